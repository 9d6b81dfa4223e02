import math

import pandas as pd
import pytest

from lch_lens.cli.printing import print_table


@pytest.mark.parametrize(
    ("values", "printed"),
    [
        ([3.18765, 0.74123, -0.0093571], ["3.19", "0.74", "-0.01"]),
        ([0.013341, 0.0051274], ["0.0133", "0.0051"]),
        ([12345.678, 1.2], ["12346", "1"]),
        ([1.23456e-7, 4e-9], ["1.23e-07", "4.00e-09"]),
        ([math.inf, 0.51234, math.nan], ["inf", "0.512", "NaN"]),
        ([0.0, 0.0], ["0", "0"]),
    ],
)
def test_a_column_is_rounded_to_three_digits_of_its_largest_value(values, printed, capsys):
    print_table(pd.DataFrame({"effect": values, "empty": math.nan}))
    assert capsys.readouterr().out.split() == ["effect", *printed]
