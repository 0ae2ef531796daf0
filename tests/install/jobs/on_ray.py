"""What the ray extra is for: python on_ray.py LAKE TESTS_FOLDER."""

import runpy
import sys

import numpy as np

import routelake


def main(url, tests):
    serve = runpy.run_path(f"{tests}/cluster/ray_cluster.py")["serve"]  # before Ray is imported
    import ray

    from routelake import cluster

    run = routelake.Lake(url).run("run")
    with serve() as nodes:
        ray.init(nodes.address)
        cluster.compact(run)
        assert cluster.verify(run).ok
        [row] = cluster.read_run(run).take_all()
        np.testing.assert_array_equal(row["experts"], run.get("a").experts)
        assert cluster.coactivation(run).num_rows
        ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
