import pytest

from ranks import Cluster, build_rank


@pytest.fixture(scope="session")
def rank_program(tmp_path_factory):
    return build_rank(tmp_path_factory.mktemp("rank"))


@pytest.fixture
def cluster(rank_program, tmp_path):
    cluster = Cluster(rank_program, tmp_path)
    yield cluster
    cluster.close()
