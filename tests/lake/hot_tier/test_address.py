import pytest

import routelake
from routelake.lake.store.hot_address import HotAddress


def test_the_url_gives_mooncakes_settings():
    assert HotAddress.parse("mooncake://master") == HotAddress("master", 50051, "tcp", "", 1024)
    url = "mooncake://10.0.0.7:7000?protocol=rdma&device=mlx5_0,mlx5_1&memory_mib=0"
    assert HotAddress.parse(url) == HotAddress("10.0.0.7", 7000, "rdma", "mlx5_0,mlx5_1", 0)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("master:50051", "must be a URL such as"),
        ("redis://master", "must be a URL such as"),
        ("mooncake://master:port", "must be a URL such as"),
        (7, "hot_tier must be"),
        ("mooncake://master?devices=mlx5_0", "no option 'devices'"),
        ("mooncake://master?device=mlx5_0", "add protocol=rdma"),
        ("mooncake://master?protocol=udp", "one of tcp, rdma"),
        ("mooncake://master?memory_mib=1GB", "memory_mib must be"),
    ],
)
def test_a_bad_url_is_refused_when_the_lake_is_opened(url, cause, tmp_path):
    with pytest.raises(routelake.InputError, match=cause):
        routelake.Lake(tmp_path, hot_tier=url)


def test_the_environment_gives_the_default_and_an_empty_text_turns_it_off(tmp_path, monkeypatch):
    monkeypatch.setenv("ROUTELAKE_HOT_TIER", "nonsense")
    with pytest.raises(routelake.InputError, match="'nonsense'"):
        routelake.Lake(tmp_path)
    with pytest.raises(routelake.InputError, match="without a hot tier"):
        routelake.Lake(tmp_path, hot_tier="").clear_hot_tier()
