"""Real SIGINTs, in a process of their own: each raises KeyboardInterrupt, and the library goes on working."""

import textwrap

from tests.support import run_python

_PRELUDE = """
import os, signal, threading, time
from concurrent.futures import ThreadPoolExecutor
from tests.support import assert_product
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
rng = np.random.default_rng(0)
x, w = rng.standard_normal((40, 256), np.float32), rng.standard_normal((256, 256), np.float32)

def interrupted(work):
    try:
        work()
    except KeyboardInterrupt:
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    else:
        raise AssertionError("the interrupt was lost")

def interrupt_in(owner, name, calls=1):
    real, left = getattr(owner, name), [calls]
    def hooked(*arguments):
        left[0] -= 1
        if not left[0]:
            os.kill(os.getpid(), signal.SIGINT)
        return real(*arguments)
    setattr(owner, name, hooked)

def in_another_thread(work):  # it would hang on a lock that the interrupt left held
    return ThreadPoolExecutor(1).submit(work).result()
"""


def run(script, **environment):
    run_python(_PRELUDE + textwrap.dedent(script), **environment)
