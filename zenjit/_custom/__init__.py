"""Users' own vector code.

`step` and `vectors` serve `post.custom`, and `njit` serves their Numba functions. The rest serve `zj.kernel`.
"""
