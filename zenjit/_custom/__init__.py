"""Users' own vector code: `step` and `tape` serve `post.custom`, and `njit` serves their Numba functions."""
