from tests.levels import LEVELS

for machine in {level.machine for level in LEVELS if level.machine.is_available()}:
    machine.build()
