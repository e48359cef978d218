"""Multiplies two matrices on the grid, block by block, and compares with NumPy.

pip install 'tuplegrid[numpy]'
python matrix_product.py 2500
"""

import sys

import numpy as np

from tuplegrid.testing import local_grid

if __name__ == "__main__":
    side = int(sys.argv[1])
    a, b = np.random.default_rng(0).random((2, side, side))
    with local_grid() as space:
        product = space.matrix("a", a).multiply(space.matrix("b", b), into="product")
        np.testing.assert_allclose(product, a @ b)
        print(
            f"{product} equals NumPy's; its largest row sum is {product.rows().map(np.sum).reduce(max):,.1f}"
        )
