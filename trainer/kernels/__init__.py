"""The kernels that stand in for plain torch code on a GPU, and the checks that admit them."""
