"""Indexes whose contents are out of range for the last request only."""

from support.analytic import make_analytic_problem, make_ones_row

LENGTHS = (70, 0, 5, 700)
INVALID_REQUEST = 3
INT32_MAX = 2**31 - 1


def iterate_invalid_problems(case, device):
    """Yields (description, problem) for each kind of out-of-range value in the case's index."""
    problem = make_analytic_problem(case.replace(lengths=LENGTHS), device, make_ones_row())
    num_pages = len(problem.cache.data)
    num_slots = num_pages * case.page_size
    capacity = -(-LENGTHS[-1] // case.page_size) * case.page_size

    # (name, index into problem.index_tensors, element of that tensor, invalid values)
    corruptions = {
        "ragged": [("end", 0, -1, (num_slots + 1, INT32_MAX))],
        "block_table": [
            ("first page", 0, (-1, 0), (-1, num_pages)),
            ("last page", 0, (-1, -1), (INT32_MAX,)),
            ("length", 1, -1, (-1, capacity + 1, INT32_MAX)),
        ],
        "page_list": [
            ("end", 0, -1, (len(problem.index_tensors[-1]) + 1000, INT32_MAX)),
            ("middle page", 1, -5, (-1, num_pages)),
            ("last_page_len", 2, -1, (-1, case.page_size + 1)),
        ],
        "top_k": [("slot", 0, (-1, 333), (-2, num_slots, INT32_MAX))],
    }[case.index]

    for name, tensor_index, element, values in corruptions:
        tensor = problem.index_tensors[tensor_index]
        original = tensor.clone()
        for value in values:
            tensor[element] = value
            yield f"{name} = {value}", problem
        tensor.copy_(original)
