import os

collect_ignore_glob = [] if os.environ.get("ZENJIT_TEST_MODELS") == "1" else ["test_*.py"]
