"""This test kills and restarts a server under a trainer that is unaware of the restarts."""

import secrets
import signal

from simulated_disk import Action, Call

import hotrows
from movielens_support import train
from support import data_file, same_bits

KILLS = [
    # The kills come after a sync but before the reply, so the retry must not apply; during a write,
    # so the retry must apply; and during a snapshot.
    (Action.KILL_AFTER, Call.SYNC, "*.log", "log", 40),
    (Action.KILL_MIDWAY, Call.WRITE, "*.log", "log", 40),
    (Action.KILL_AFTER, Call.RENAME, "*", "automatic snapshot", 2),
]


def test_movielens_with_three_kills_ends_with_the_same_bits(start, disk, local, threads, listen):
    data_file("movielens/ratings.csv")  # To skip here, and not on the trainer's thread.
    token = secrets.token_hex(16)
    options = *listen, "--snapshot-log-mib", "16"
    with hotrows.connect(listen[1], token=token, timeout=120) as db:
        training = threads.submit(train, db)
        for action, calls, files, during, skip in KILLS:
            disk.rule(action, calls, files, during=during, skip=skip)
            server = start(*options, token=token, changes=["hurried"])
            assert server.wait() == -signal.SIGKILL, server.log()
            assert disk.last_kill()[:2] == (during, calls) and not training.done()
            disk.cut_power(skip)
        start(*listen, token=token, simulated=False)
        user, item, _ = training.result()
    wanted = train(local)
    assert same_bits(user, wanted[0]) and same_bits(item, wanted[1])
