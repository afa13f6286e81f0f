"""Passing a Python object through MONAI's dictionaries."""

from typing import Any, Self

type Item = dict[str, Any]


class Reference[T](str):
    """A name that refers to an object.

    MONAI collates and decollates only tensors, numbers and strings. This is a string, so it passes through a
    `DataLoader` and an engine as a file name does. Copies share the object, which must not be modified.

    Attributes:
        target: the object.
    """

    target: T

    def __new__(cls, name: str, target: T) -> Self:
        reference = super().__new__(cls, name)
        reference.target = target
        return reference

    def __getnewargs__(self) -> tuple[str, T]:  # type: ignore[override]
        return str(self), self.target

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
