"""What the Ray launcher needs of Ray. Whole runs on a cluster are in e2e/test_cluster.py."""


def test_ray_still_has_the_private_function_that_gives_each_nodes_free_resources():
    from ray._private.state import available_resources_per_node

    assert callable(available_resources_per_node)
