"""The random choices of the sweep: sizes, types, packed boundaries, and how each tensor lies in memory."""

import math
import random

import torch

from helpers.cases import DTYPES, named_outputs
from helpers.support import DEVICE


def surrounded(x, margins, order=None):
    """x as a view of a larger buffer of NaN, or of the largest integer, whose dimensions lie in that `order`.

    `margins` has the elements before and after x, for as many of its last dimensions as it names.
    """
    margins, order = [*[(0, 0)] * x.ndim, *margins][-x.ndim :], order or list(range(x.ndim))
    shape = [before + size + after for size, (before, after) in zip(x.shape, margins, strict=True)]
    poison = math.nan if x.is_floating_point() else torch.iinfo(x.dtype).max
    view = x.new_full([shape[dim] for dim in order], poison).permute([order.index(dim) for dim in range(x.ndim)])
    for dim, (before, _) in enumerate(margins):
        view = view.narrow(dim, before, x.shape[dim])
    return view.copy_(x)


# These keep the alignment of a row of 16 n elements, which the fastest kernels need.
ALIGNED_LAYOUTS = {
    "dense": lambda x: x,
    "a slice of a projection": lambda x: surrounded(x, [(x.shape[-1], x.shape[-1])]),
    "gaps between rows": lambda x: surrounded(x, [(1, 1)] * (x.ndim - 1) + [(0, 0)]),
    "leading dimensions reversed": lambda x: surrounded(x, [], [*reversed(range(x.ndim - 1)), x.ndim - 1]),
}
LAYOUTS = ALIGNED_LAYOUTS | {
    "misaligned": lambda x: surrounded(x, [(1, 2)]),
    "reversed": lambda x: surrounded(x, [], [*reversed(range(x.ndim))]),
    "every other element": lambda x: surrounded(x[..., None], [(0, 1)])[..., 0],
}


class Draw(random.Random):
    """One test's choices. All but lengths and values hold for each of its calls, so that they share their compiles."""

    def __init__(self, name):
        super().__init__(name)
        self.layouts, self.chosen_layouts = LAYOUTS, {}
        self.residue = self.choice([0, self.randrange(16)])
        self.index_type = self.choice([torch.int32, torch.int32, torch.int64])

    def chance(self, probability):
        return self.random() < probability

    def as_in_a_model(self):
        """Whether to keep to a model's sizes. The layouts then stay aligned, as Hopper's own kernels need."""
        if chosen := self.chance(0.4):
            self.layouts = ALIGNED_LAYOUTS
        return chosen

    def dtype(self):
        return self.choice([torch.bfloat16, *DTYPES])

    def dtype_beside(self, dtype):
        """For a gate, a state or a parameter. Its gradient must be able to hold the accuracy promised for `dtype`."""
        return dtype if dtype == torch.float32 else self.choice(DTYPES)

    def size(self, low, high):
        """Each octave is as likely, and half the sizes are at or beside a multiple of 16."""
        size = round(2 ** self.uniform(math.log2(low), math.log2(high)))
        if size > 8 and self.chance(0.5):
            size = 16 * round(size / 16) + self.choice([-1, 0, 0, 0, 1])
        return min(max(size, low), high)

    def length(self, low, high):
        """All of a test's are equal modulo 16, since Triton compiles anew for a stride with another alignment."""
        return self.choice(range(low + (self.residue - low) % 16, high + 1, 16))

    def seed_of_values(self):
        return self.randrange(2**16)

    def boundaries(self, length, count):
        """Of `count` documents. Some are empty or end with a chunk, and a few tokens may be left out at either end."""
        first, last = self.choice([0, 0, 0, min(length // 8, 3)]), length - self.choice([0, 0, min(length // 4, 5)])
        cuts = [first]
        for _ in range(count - 1):
            cut = self.choice([self.randint(first, last), cuts[-1] + self.choice([0, 1, 63, 64, 65])])
            cuts.append(min(cut, last))
        return torch.tensor([*sorted(cuts), last], device=DEVICE)

    def place(self, name, x):
        if name not in self.chosen_layouts:
            self.chosen_layouts[name] = self.choice(["dense", *self.layouts])
        x = x if x.is_floating_point() or x.dtype == torch.uint8 else x.to(self.index_type)
        print(f"  {name}: {list(x.shape)} {x.dtype}, {self.chosen_layouts[name]}")
        return LAYOUTS[self.chosen_layouts[name]](x)

    def placed(self, case):
        """The case with each tensor in its own layout. It is printed, for pytest to show beside a failure."""
        print("A call with", {name: x for name, x in case.items() if not torch.is_tensor(x)})
        return {name: self.place(name, x) if torch.is_tensor(x) else x for name, x in case.items()}


class WithPlacedGradients:
    """An op, or a `Form`, whose backward gets the outputs' gradients in drawn layouts."""

    def __init__(self, op, draw):
        self.wrapped, self.draw = op, draw

    def __getattr__(self, name):
        return getattr(self.wrapped, name)

    def __call__(self, **case):
        outputs = self.wrapped(**case)
        for name, y in named_outputs(outputs).items():
            if y.requires_grad:
                y.register_hook(lambda dy, name=name: self.draw.place(f"gradient of {name}", dy))
        return outputs
