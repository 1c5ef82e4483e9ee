"""Feeds damaged snapshot files to the reader under a memory cap: `python -m state.fuzz COUNT DIRECTORY`, from tests/.

Most get a correct checksum again, or nothing behind that check would be reached.
"""

import collections
import json
import random
import resource
import sys
import zlib
from pathlib import Path

import gymnasium as gym

from resim_envs import Snapshot, SnapshotError, restore_state, save_state
from resim_envs.state.storage import CHECKSUM, MAGIC, PREFIX

HEADROOM = 200 << 20
INVALID_NODES = [
    *(None, -1, 2**62, 10**30, 1e308, "", "O", "|V9999999999", "<U999999999", "f8,f8", {}, [], [[]], ["again", 99]),
    *(["array", "<f8", [2**40]], ["array", "|u1", [2**31, 0]], ["array", "|O8", [1]], ["array", "<U0", [2**40]]),
    *(["bytes", 2**40], ["bytes", -1], ["objects", ["tuple", 2**40]], ["objects"], ["dict", ["list"], 1]),
    *(["generator", ["dict"]], ["snapshot", None, None, None], ["int", "0x" + "f" * 5000]),
    *(["tuple", "deque", ["list"], 2**62], ["tuple", "ref", 7], ["tuple", "objects", 2**40, ["list"]]),
]


def pack_file(text, data):
    content = PREFIX.pack(MAGIC, len(text), len(data)) + text + data
    return content + CHECKSUM.pack(zlib.crc32(content))


def list_nested_lists(node):
    return (
        [node, *(inner for item in node if isinstance(item, list) for inner in list_nested_lists(item))] if node else []
    )


def corrupt_content(content, rng):
    end = PREFIX.size + PREFIX.unpack_from(content)[1]
    text, data = content[PREFIX.size : end], content[end : -CHECKSUM.size]
    index = rng.randrange(len(content))
    match rng.randrange(12):
        case 0:
            return content[:index]
        case 1:
            return content[:index] + rng.randbytes(8) + content[index + 8 :]
        case 2:
            return pack_file(text, rng.randbytes(rng.choice([len(data), index])))
        case 3:
            depth = rng.choice([101, 900, 100_000])
            return pack_file(b'["snapshot",1,' + b'["list",' * depth + b"0" + b"]" * (depth + 1), b"")
        case 4:
            return pack_file(text[:index] + rng.randbytes(1) + text[index + 1 :], data)
    tree = json.loads(text)
    node = rng.choice(list_nested_lists(tree))
    index = rng.randrange(len(node))
    node[index : index + 1] = rng.choice(
        [[], [node[index]] * 2, [rng.choice(INVALID_NODES)], [rng.choice(INVALID_NODES)]]
    )
    return pack_file(json.dumps(tree).encode(), data)


def main(count, directory):
    env = gym.wrappers.NormalizeReward(gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 2))
    env.reset(seed=0)
    valid_snapshot, path = save_state(env), directory / "fuzzed"
    valid_snapshot.save(path)
    content, rng, counts = path.read_bytes(), random.Random(0), collections.Counter()
    memory_limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + HEADROOM
    resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
    for _ in range(count):
        path.write_bytes(corrupt_content(content, rng))
        try:
            snapshot = Snapshot.load(path)
        except ValueError:
            counts["unreadable"] += 1
            continue
        try:
            restore_state(env, snapshot)
        except SnapshotError as error:
            assert not isinstance(error.__cause__, MemoryError)
            assert save_state(env) == valid_snapshot
            counts["mismatch"] += 1
        else:
            restore_state(env, valid_snapshot)
            counts["restored"] += 1
    print(json.dumps(counts))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
