"""Custom steps in the code cache."""

from tests.support import run_python


def test_the_disk_cache_tells_definitions_apart():
    script = """
        import os
        from zenjit.dispatch.runtime import code_cache
        @zj.post.custom
        def step(v):
            return v * float(os.environ["GAIN"])
        code_cache.compile_listeners.append(lambda name: "step#" in name and print("compiled"))
        print(zj.apply(np.float32([1]), step)[0])
    """
    runs = [run_python(script, GAIN=gain).stdout for gain in "232"]
    assert [run.split()[-1] for run in runs] == ["2.0", "3.0", "2.0"] and "compiled" not in runs[2]
