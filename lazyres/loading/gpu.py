"""What a sample keeps of CUDA's state. Nothing here starts CUDA."""

import torch

from lazyres.scheduling.sample import current_sample

GeneratorStates = list[tuple[torch.Generator, torch.Tensor]]


def is_in_use() -> bool:
    """False in a forked worker, too."""
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call, unused-ignore]


def reseeded_generators() -> GeneratorStates:
    """The GPUs' default generators, if the running sample has called `torch.manual_seed`.

    Otherwise they belong to the training loop. Even putting the same state back would make cuDNN
    draw new dropout masks for an RNN.
    """
    if not is_in_use() or current_sample() is None:
        return []
    # lazyres seeds only the CPU's generator, and `torch.manual_seed` gives all the same seed.
    seed = torch.initial_seed()
    reseeded = [each for each in torch.cuda.default_generators if each.initial_seed() == seed]
    return [(generator, generator.get_state()) for generator in reseeded]
