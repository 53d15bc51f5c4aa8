import torch

from crowd_yolo_mmdet.engine.muon import MuonAdamW, orthogonalize


def test_the_update_is_nearly_the_polar_factor():
    matrix = torch.randn(96, 40, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    inner = left.T @ orthogonalize(matrix[None])[0] @ right.T
    assert (inner - torch.eye(40)).abs().max() < 0.35


def test_steps_match_torchs_muon_and_adamw():
    generator = torch.Generator().manual_seed(0)
    shapes = [(64, 32), (64, 32), (8, 64), (64,)]
    actual, expected = ([torch.zeros(shape, requires_grad=True) for shape in shapes] for _ in range(2))
    settings = {"lr": 0.01, "weight_decay": 0.1}
    optimizers = [
        MuonAdamW(actual, **settings),
        torch.optim.Muon(expected[:2], momentum=0.9, adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW(expected[2:], **settings),
    ]
    for _ in range(3):
        for first, second in zip(actual, expected, strict=True):
            first.grad = torch.randn(first.shape, generator=generator)
            second.grad = first.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for first, second in zip(actual, expected, strict=True):
        assert (first - second).norm() < 0.03 * second.norm()  # torch iterates in bfloat16
