from tests.net.support import bench

__all__ = ["bench"]
