"""Named fields for the kernels' argument structs, at the cost of building a tuple.

Every field of an argument struct is 8 bytes wide, so a kernel receives its struct as a flat sequence of integers.
"""

import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, dataclass_transform

type Pointer = int  # an address, or NULL
type FloatBits = int  # the result of memory.get_float_bits
NULL = 0

# Per struct, the annotation of each scalar field by its path, such as "plan.rowptr", in memory order.
LAYOUTS: dict[Any, dict[str, object]] = {}


class Struct:
    """The static type of a packed struct, which at run time is a tuple of integers."""

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[int]: ...


@dataclass_transform(kw_only_default=True)
def define_struct[S: Struct](declaration: type[S]) -> type[S]:
    """Replaces a class of annotated fields with a function that takes them as keywords and returns a flat tuple.

    A field is annotated as ``int``, ``bool``, ``Pointer``, ``FloatBits`` or another struct. The function is generated,
    as ``namedtuple`` generates its constructor, because a loop over the fields would cost microseconds per call.
    """
    fields = inspect.get_annotations(declaration)
    parameters, items, layout = [], [], dict[str, object]()
    for name, annotation in fields.items():
        parameters.append(f"{name}={vars(declaration)[name]!r}" if name in vars(declaration) else name)
        if annotation in LAYOUTS:
            items.append(f"*{name}")
            layout |= {f"{name}.{path}": scalar for path, scalar in LAYOUTS[annotation].items()}
        else:
            items.append(name)
            layout[name] = annotation
    constructor: type[S] = eval(f"lambda *, {', '.join(parameters)}: ({', '.join(items)},)", {})
    constructor.__name__ = constructor.__qualname__ = declaration.__name__
    LAYOUTS[constructor] = layout
    return constructor


def get_field_index(struct: type[Struct], path: str) -> int:
    """The index of a scalar field in the packed struct, for a caller that packs once and updates a few fields."""
    return list(LAYOUTS[struct]).index(path)
