"""ZeRO++ against torch's `fully_shard` on two nodes of two ranks, with interleaved timing."""

from tests.nexus.distributed import network_link as link

LINK_BANDWIDTH = "50mbit"  # low enough to also limit the unquantized two-hop collectives
MODEL_DESCRIPTION = "6 layers of width 192, 2 x 2 ranks"


def test_zero_plusplus_is_twice_as_fast_on_a_slow_link(compare, tmp_path):
    result = link.measure_link(tmp_path, 6, 192, 5, LINK_BANDWIDTH)
    fast, slow, size = (
        result["fast_s"],
        result["slow_s"],
        f"{MODEL_DESCRIPTION}, 50 Mbit/s between the nodes",
    )
    assert slow["fsdp2"] >= 3 * fast["fsdp2"], (
        "the link is not the bottleneck: lower LINK_BANDWIDTH"
    )

    def compare_with_fsdp2(title, size, our_times, peer_times, **target):
        compare(title, size, our_times, peer_times, "fully_shard", package="torch", **target)

    compare_with_fsdp2("ZeRO++ step", size, slow["zero++"], slow["fsdp2"], at_least=2)
    compare_with_fsdp2("ZeRO++ step with 2-bit differences", size, slow["beyond"], slow["fsdp2"])
    # This comparison does not depend on gloo's choice of algorithms.
    peer = "the same two hops, unquantized"
    compare("ZeRO++ step", size, slow["zero++"], slow["unquantized"], peer, at_least=2)
    cause = "Quantization takes time, and sending fewer bytes saves none on a fast link."
    compare_with_fsdp2(
        "ZeRO++ step", f"{MODEL_DESCRIPTION}, no limit", fast["zero++"], fast["fsdp2"], cause=cause
    )
