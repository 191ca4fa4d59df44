import torch


def test_the_kernels_of_torch_compile_are_captured(launches):
    @torch.compile(fullgraph=True)
    def model(x):
        return x.sin() + 1, x.sum(dim=0)

    model(torch.ones(512, 256, device="cuda"))

    real = [launch for launch in launches if not launch.trial]
    kinds = {launch.kernel.name.split("_")[1] for launch in real}
    assert "poi" in kinds
    assert kinds & {"red", "per"}
    assert {launch.caller.file for launch in launches} == {__file__}
    assert all("XBLOCK=" in launch.config for launch in launches)
