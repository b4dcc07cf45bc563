"""The shapes of real models' parameters, and gradients that are new tensors at every step."""

from collections.abc import Callable, Iterator, Sequence

import torch

Shape = tuple[int, ...]


def gpt2(layers: int = 12, vocabulary: int = 50257, width: int = 768) -> Iterator[Shape]:
    yield from [(vocabulary, width), (1024, width), (width,), (width,)]
    for _ in range(layers):
        yield from [(width,)] * 4
        for inputs, outputs in [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]:
            yield from [(inputs, outputs), (outputs,)]


def hidden_matrices(layers: int, width: int) -> list[Shape]:
    return [shape for shape in list(gpt2(layers, width=width))[4:] if len(shape) == 2]


def llama_matrices(layers: int) -> list[Shape]:
    """Those of a Llama of 1B parameters, whose keys and values have a quarter of the heads."""
    attention = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048)]
    return [*attention, (8192, 2048), (8192, 2048), (2048, 8192)] * layers


def lora(tensors: int = 288, rank: int = 8) -> list[Shape]:
    return [(rank, 768), (768, rank)] * (tensors // 2)


def resnet50() -> Iterator[Shape]:
    def convolution(outputs: int, inputs: int, size: int) -> list[Shape]:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]  # with its batch norm

    yield from convolution(64, 3, 7)
    inputs = 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            yield from convolution(width, inputs, 1) + convolution(width, width, 3) + convolution(4 * width, width, 1)
            yield from convolution(4 * width, inputs, 1) if block == 0 else []
            inputs = 4 * width
    yield from [(1000, 2048), (1000,)]


def vit(layers: int = 12, width: int = 768, patch: int = 16, tokens: int = 197) -> Iterator[Shape]:
    yield from [(1, 1, width), (1, tokens, width), (width, 3, patch, patch), (width,)]
    for _ in range(layers):
        yield from [(width,)] * 4
        for inputs, outputs in [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]:
            yield from [(outputs, inputs), (outputs,)]
    yield from [(width,), (width,), (1000, width), (1000,)]


WORKLOADS: dict[str, list[Shape]] = {
    "gpt2": list(gpt2()),
    "gpt2-flat": [(sum(torch.Size(shape).numel() for shape in gpt2()),)],  # as ZeRO hands it to an optimizer
    "gpt2-block": hidden_matrices(1, 768),
    "gpt2-hidden": [shape[::-1] for shape in hidden_matrices(12, 768)],  # as `nn.Linear` stores them
    "llama": llama_matrices(4) + [(2048,)] * 8,
    "llama-hidden": llama_matrices(4),
    "llama-lora": [shape for rows, cols in llama_matrices(16) for shape in ((16, cols), (rows, 16))],
    "experts-96": [(768, 2048), (768, 2048), (2048, 768)] * 32,
    "narrow-blocks": hidden_matrices(12, 256),
    "experts": [(128, 512)] * 128,
    "resnet50": list(resnet50()),
    "vit": list(vit()),
    "lora": lora(),
    "lora-200": lora(tensors=200),
    "lora-10x-tensors": lora(tensors=2880),
    "lora-10x-elements": lora(rank=80),
    "small": [(1024,)] * 1000,
    "small-10x-tensors": [(1024,)] * 10000,
    "small-10x-elements": [(10240,)] * 1000,
}


class Model:
    """Parameters that all contenders step in turn, each with state of its own."""

    def __init__(
        self,
        shapes: Sequence[Shape],
        dtype: torch.dtype,
        device: torch.device,
        place: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.contiguous,
    ) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def draw(scale: float) -> list[torch.Tensor]:
            return [torch.randn(shape, generator=generator, device=device).mul_(scale).to(dtype) for shape in shapes]

        self.params = [torch.nn.Parameter(place(tensor)) for tensor in draw(0.02)]
        self.elements = sum(param.numel() for param in self.params)
        self._gradients = draw(0.01)
        self._pools = [[torch.empty_like(param) for param in self.params] for _ in range(3)]
        self._turn = 0

    def new_gradients(self) -> None:
        """New objects at other addresses, freshly written, as after a backward pass. Some peers overwrite theirs."""
        self._turn += 1
        pool = self._pools[self._turn % len(self._pools)]
        torch._foreach_copy_(pool, self._gradients)
        for param, gradient in zip(self.params, pool, strict=True):
            param.grad = gradient.detach()
