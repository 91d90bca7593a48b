"""The public API, through public names only. These tests are added to, and not edited."""
