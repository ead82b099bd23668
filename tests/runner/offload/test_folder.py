import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from octavo.runner.offload.disk import DiskTier
from octavo.runner.offload.folder import Folder
from octavo.weights import identity

ROW = np.arange(4000, dtype=np.uint8)  # With its trailer, a file takes one block.


def tier(folder, files, name="model"):
    return DiskTier(Folder(folder, files * 4096), name, {0: len(ROW)})


def count(folder):
    return len(list(folder.glob("octavo-prefixes/*/*/*")))


def test_writers_that_share_a_folder_keep_one_budget_and_evict_in_order_of_use(tmp_path):
    rng, tiers, used = random.Random(0), [tier(tmp_path, 100, name) for name in "aab"], {}
    for now in range(1, 600):
        which, name = rng.randrange(3), (bytes([rng.randrange(100)]), 0)
        held = sorted(used, key=used.get)[-100:]
        assert tiers[which].touch(name, now) == ((which == 2, name) in held)
        assert tiers[which].has(name) or tiers[which].write(name, ROW, now)
        used[which == 2, name] = now
    assert count(tmp_path) == 100 and not tiers[0].write((b"older", 0), ROW, 0)


def test_writers_at_once_never_leave_a_wrong_entry(tmp_path):
    def work(seed):
        rng, disk, row, hits = random.Random(seed), tier(tmp_path, 8), np.empty_like(ROW), 0
        for _ in range(100):
            disk.write((bytes([key := rng.randrange(12)]), 0), ROW + key, time.time_ns())
            with suppress(FileNotFoundError):
                disk.read((bytes([key := rng.randrange(12)]), 0), row)
                assert (row == ROW + key).all()
                hits += 1
        return hits

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(4))) and count(tmp_path) <= 8


def test_a_nearly_full_disk_gets_no_more_and_a_deleted_folder_is_made_again(tmp_path, monkeypatch):
    disk = tier(tmp_path, 100)
    for key in range(6):
        if key == 3:
            full = shutil.disk_usage(tmp_path)._replace(free=4096)
            monkeypatch.setattr(shutil, "disk_usage", lambda _, full=full: full)
        assert disk.write((bytes([key]), 0), ROW, key)
    assert [disk.has((bytes([key]), 0)) for key in range(6)] == [False] * 3 + [True] * 3
    shutil.rmtree(tmp_path / "octavo-prefixes")
    with pytest.raises(OSError, match="its disk is full"):
        disk.write((b"a", 0), ROW, 9)
    monkeypatch.undo()
    assert disk.write((b"a", 0), ROW, 9) and count(tmp_path) == 1


def test_a_large_files_digest_is_kept_only_while_the_file_is_unchanged(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_SETTLED_SECONDS", 0)
    file, digests = tmp_path / "weights", []
    for byte in b"aba":
        time.sleep(0.02)
        file.write_bytes(bytes([byte]) * (2 << 20))
        digests.append(identity.digest_of_files([file]))
    assert digests[0] == digests[2] != digests[1]
    monkeypatch.setattr(identity, "_CHUNK", 0)  # Reading it again would now find nothing.
    assert identity.digest_of_files([file]) == digests[0]
