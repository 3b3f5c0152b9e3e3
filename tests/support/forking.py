"""Running part of a test in a forked child."""

import faulthandler
import os
import signal
import tempfile
import traceback


def in_child(function):
    """Fails if `function` raises there, crashes or hangs, with all that the child had to say."""
    with tempfile.TemporaryFile("w+", errors="replace") as said:
        if (child := os.fork()) == 0:
            try:
                os.dup2(said.fileno(), 2)
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                faulthandler.enable(2)
                faulthandler.register(signal.SIGALRM, 2, chain=True)
                signal.alarm(60)
                function()
                os._exit(0)
            except BaseException:
                os.write(2, traceback.format_exc().encode())
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        said.seek(0)
        how = "hung" if status == -signal.SIGALRM else f"ended with status {status}"
        assert status == 0, f"the child {how}:\n{said.read()}"
