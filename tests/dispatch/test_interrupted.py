"""SIGINTs at chosen places inside the compiler, the packer and the pool."""

from tests.api.test_interrupts import run


def test_while_compiling(tmp_path):
    script = """
        import llvmlite.binding as llvm
        from numba.core import lowering, typing
        from zenjit.dispatch.runtime import code_cache
        for place in [
            (typing.BaseContext, "_insert_global", 20),  # while Numba fills its tables
            (lowering.Lower, "lower_inst", 5),
            (llvm.ffi.ObjectRef, "__del__"),  # where Python drops any exception
            (llvm.ExecutionEngine, "finalize_object"),
        ]:
            interrupt_in(*place)
            interrupted(lambda: zj.linear(x[:1], w))
        assert_product(in_another_thread(lambda: zj.linear(x[:1], w)), x[:1], w)
        assert not list(code_cache.folder().glob("*.tmp"))
    """
    run(script, ZENJIT_CACHE_DIR=str(tmp_path), ZENJIT_NUM_THREADS="2")


def test_while_packing_tracing_and_running():
    run("""
        from zenjit.kernels.formats.views import PackView
        from zenjit.dispatch.runtime import pool

        zj.linear(x, w.copy(), const_weights=True)
        interrupt_in(pool, "launch")
        interrupted(lambda: zj.linear(x, w, const_weights=True))
        assert zj.weight_cache.info().entries == 0
        assert_product(in_another_thread(lambda: zj.linear(x, w, const_weights=True)), x, w)

        q = zj.quantize(w, block_size=32)
        interrupt_in(PackView, "write")  # the codes are packed, and the scales not yet
        interrupted(lambda: zj.linear(x, q))
        assert_product(zj.linear(x, q), x, q)

        interrupted(lambda: zj.post.custom(lambda v: (os.kill(os.getpid(), signal.SIGINT), time.sleep(5))))
        assert zj.post.custom(lambda v: 2 * v)(x)[0, 0] == 2 * x[0, 0]

        def work(delay):
            with zj.options(threads=2):
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
                for _ in range(10**6):
                    zj.linear(np.tile(x, (8, 1)), w, const_weights=True)
                    zj.weight_cache.clear()

        expected, options = zj.linear(x, w, const_weights=True), zj.get_options()
        for delay in rng.uniform(0.001, 0.02, 40):
            interrupted(lambda: work(delay))
            with zj.profile() as calls:
                assert (zj.linear(x, w, const_weights=True) == expected).all()
            assert len(calls.records) == 1 and zj.get_options() == options
    """)
