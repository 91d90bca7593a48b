"""One table of cases for every operator. A case makes a `Problem` from a `Source` of choices."""

from tests.support.cases import convolution, experts, products, quantized, rows, transformer

CASES = {
    name: case
    for family in (rows, quantized, products, experts, convolution, transformer)
    for name, case in family.CASES.items()
}
