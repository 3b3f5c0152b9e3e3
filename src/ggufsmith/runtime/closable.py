"""What is closed at the end of a `with` block."""

from abc import ABC, abstractmethod
from typing import NoReturn, Self

from ggufsmith.errors import Error


class Closable(ABC):
    @abstractmethod
    def close(self) -> None:
        """Free everything. Closing twice does no harm."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise Error(
            f"a {type(self).__name__} cannot be pickled or copied",
            "pass the model's path and load it in each process, or let forked ones inherit it",
        )
