"""Real models, which are downloaded. These tests run only with ZENJIT_TEST_MODELS=1."""
