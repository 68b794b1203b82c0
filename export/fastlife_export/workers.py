"""The start of a process that decodes for fastlife. It lies in this package so that the process imports no PyTorch."""

import os
import signal
import threading
import time


def start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports Ctrl-C, once
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()


def _end_with(parent: int) -> None:
    """A parent that is killed cannot stop its workers, which would wait for ever to hand it their results."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
