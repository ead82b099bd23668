from tests.emulator import library

library()
