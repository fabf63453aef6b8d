"""Names for vector parameters, which samplers and analyses treat as their scalar elements."""

import xarray as xr

# The names of the elements of each vector parameter.
type Vectors = dict[str, tuple[str, ...]]


def list_element_names(name: str, length: int) -> tuple[str, ...]:
    """Return `name[0]`, `name[1]` and so on."""
    return tuple(f"{name}[{index}]" for index in range(length))


def get_element_dim(name: str) -> str:
    """Return the dimension of the vector parameter `name` in results."""
    return f"{name}_element"


def find_vectors(posterior: xr.Dataset) -> Vectors:
    """Return the vector parameters of `posterior`: each variable `x` over `x_element`."""
    return {
        str(name): list_element_names(str(name), array.sizes[dim])
        for name, array in posterior.items()
        if (dim := get_element_dim(str(name))) in array.dims
    }


def add_vector_elements(posterior: xr.Dataset) -> xr.Dataset:
    """Return `posterior` with a further scalar variable for each element of a vector parameter."""
    elements = {
        element_name: posterior[name].isel({get_element_dim(name): index}, drop=True)
        for name, element_names in find_vectors(posterior).items()
        for index, element_name in enumerate(element_names)
    }
    return posterior.assign(elements) if elements else posterior
