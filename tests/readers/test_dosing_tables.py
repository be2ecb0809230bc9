"""The subjects, times and doses of a table, under the titles and in the units that people use."""

import datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxsim import ModelError
from jaxsim.readers.tables.measurements import read_dosing_table, read_observations
from jaxsim.readers.tables.nonmem import Covariates


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "table.csv").write_text(text.replace(" / ", "\n"), encoding="utf-8")
        return tmp_path / "table.csv"

    return save


@pytest.fixture
def records(saved):
    return lambda text, **columns: read_dosing_table(saved(text), columns, Covariates())


@pytest.fixture
def measured(saved):
    return lambda text, **columns: read_observations(
        saved(text), ["A"], columns=columns, outputs=None, rows=None
    )


GROUPED = {
    "stacked": "a,0,9,. / a,2,0,5 / b,0,9,. / b,2,0,4",
    "by time": "1,0,9,. / 2,0,9,. / 1,2,0,5 / 2,3,0,4",
    "no time in common": "1,0,9,. / 1,4,0,5 / 2,1,9,. / 2,3,0,4",
    "one after the other": "1,0,9,. / 1,2,0,5 / 2,10,9,. / 2,12,0,4",
    "a placebo": "1,0,9,. / 1,2,0,5 / 2,1,0,1 / 2,3,0,1",
    "named once": "a,0,9,. / ,2,0,5 / b,0,9,. / ,3,0,4",
    "no doses": "a,1,0,5 / a,3,0,4 / b,2,0,6 / b,4,0,3",
}


@pytest.mark.parametrize("layout", GROUPED)
def test_subjects_under_an_unknown_title_are_not_pooled(records, measured, layout):
    for read in records, measured:
        with pytest.raises(ModelError, match="column 'Tier'"):
            read(f"Tier,TIME,AMT,DV / {GROUPED[layout]}")


def test_subjects_under_other_titles(records):
    rows = GROUPED["stacked"]
    for title in "SUBJ", "USUBJID", "Patient ID", "Animal", "CID=ID":
        assert records(f"{title},TIME,AMT,DV / {rows}").subjects == ("a", "b")
    assert records(f"Tier,TIME,AMT,DV / {rows}", subject="Tier").subjects == ("a", "b")
    assert records(f"Tier,TIME,AMT,DV / {rows}", subject=None).subjects == ("",)
    for title in "replicate", "Name":
        with pytest.raises(ModelError, match=f"column '{title}'"):
            records(f"{title},TIME,AMT,DV / {rows}")
    both_outputs = "TIME,AMT,DVID / 0,9,1 / 2,0,1 / 4,0,1 / 2,0,2 / 4,0,2"
    assert records(both_outputs).subjects == ("",)
    with pytest.raises(ModelError, match="column 'STUDY'"):
        records("STUDY,ID,TIME,AMT / 1,1,0,9 / 1,1,2,0 / 2,1,0,9 / 2,1,2,0")


@pytest.mark.parametrize(
    "text",
    [
        "TIME,AMT,DV,TAD / 0,9,.,0 / 2,0,5,2 / 12,0,1,12 / 12,9,.,0 / 14,0,6,2",
        "TIME,AMT,A,TAD / 0,9,.,0 / 2,0,5,2 / 12,0,1,12 / 12,9,.,0 / 14,0,6,2",
        "TIME,AMT,DV,OCC,DOSE / 0,9,.,1,9 / 2,0,5,1,9 / 12,5,.,2,5 / 14,0,6,2,5",
        "TIME,AMT,DV,kind / 0,9,.,dose / 12,9,.,dose / 2,0,5,sample / 14,0,6,sample",
        "TIME,AMT,DV,Date / 0,9,.,5Mar24 / 2,0,5,5Mar24 / 24,9,.,6Mar24 / 26,0,6,6Mar24",
        "TIME,AMT,DV,ALB / 0,9,.,4.1 / 2,0,5,4.1 / 12,9,.,3.9 / 14,0,6,3.9",
        "TIME,AMT,DV,row / 0,9,.,1 / 2,0,5,2 / 12,9,.,3 / 14,0,6,4",
        "TIME,AMT,A,X=DROP,DROP,DROP / 0,9,.,1,1,1 / 2,0,5,1,1,1 / 14,0,6,1,1,1",
    ],
)
def test_other_columns_are_no_subjects(records, measured, text):
    assert records(text).subjects == measured(text).records.subjects == ("",)


@pytest.mark.parametrize(
    ("titles", "row", "role", "value"),
    [
        ("TIME (h),AMT,DUR (min)", "0,9,30", "duration", 0.5),
        ("Time_days,AMT,DUR_h", "0,9,6", "duration", 0.25),
        ("minutes,AMT,TINF [hr]", "0,9,2", "duration", 120),
        ("TIME (h),AMT,DUR （min）", "0,9,30", "duration", 0.5),
        ("TIME,AMT,DUR (h)", "0,9,2", "duration", 2),
        ("TIME (h),AMT,II (weeks)", "0,9,1", "ii", 168),
        ("TIME,AMT,II", "0,9,1:30", "ii", 1.5),
        ("TIME (d),AMT,II", "0,9,12:00:00", "ii", 0.5),
        ("TIME (h),AMT (mg),RATE (µg/min)", "0,9,50", "rate", 3),
        ("TIME (h),AMT (g/kg),RATE (mg/kg/day)", "0,9,48000", "rate", 2),
        ("TIME (h),AMT (g),RATE (mg/min)", "0,9,-2", "rate", -2),
        ("TIME,DOSE=AMT", "0,9", "amount", 9),
        ("TIME,AMT=DOSE,RATE=DROP", "0,9,3", "duration", 0),
        ("TIME,AMT,II,SS", "0,9,12,3", "ss", 1),
    ],
)
def test_doses_in_the_units_of_the_times_and_amounts(records, titles, row, role, value):
    assert records(f"{titles} / {row}").doses[role][0] == pytest.approx(value)


@pytest.mark.parametrize(
    ("titles", "first", "second"),
    [
        ("DATE,TIME", "3/25/2024,8:30", "3/26/2024,10:30"),
        ("DATE=DROP,TIME", "2024-02-29,8", "2024-03-01,10"),
        ("Date,TIME", "31.12.99,8:30:15", "1.1.00,10:30:15"),
        ("DATE (m/d/y),TIME", "3/4/24,8.5", "3/5/24,10:30"),
        ("DAT1,TIME", "4-3-24,8", "5-3-24,10"),
        ("DAT2=DROP,TIME", "24/3/4,8", "24/3/5,10"),
        ("DAT3,TIME", "2024/4/3,8", "2024/5/3,10"),
        ("DATE,TIME", "-1,8", "0,10"),
        ("DATE,TIME", "10-12,8", "10-13,10"),
        ("DATE,TIME", "20240331,8", "20240401,10"),
        ("date,TIME", "04MAR2024,11:00 AM", "5 March 2024,1 pm"),
        ("DAY,TIME", "1,8:00", "2,10:00"),
        ("Date,TIME", "3/4/2024,0", "3/5/2024,26"),
        ("Date,TIME (days)", "2024-03-04,0", "2024-03-30,26"),
        ("TIME", "8:15", "34:15"),
        ("TIME", "2024-03-30T08:00+01:00", "2024-03-31T11:00:00+02:00"),
        ("DateTime", "25/03/2024 08:00", "26/03/2024 10:00"),
    ],
)
def test_dates_and_clock_times(records, titles, first, second):
    assert_allclose(records(f"{titles},AMT / {first},9 / {second},0").time, [0, 26])


def test_a_sample_at_24_hours_is_not_put_off_by_its_date(records):
    assert records("Date,TIME,AMT / 2024-03-01,0,9 / 2024-03-02,24,0").time.tolist() == [0, 24]


def test_the_dates_of_frames_and_workbooks(tmp_path):
    stamps = pd.to_datetime(["2024-03-01 08:00", "2024-03-02 10:00", "2024-05-01 00:00"])
    frame = pd.DataFrame({"ID": [1, 1, 2], "AMT": [9, 0, 9]})
    for given in (
        frame.assign(TIME=stamps),
        frame.assign(DATE=stamps.normalize(), TIME=stamps.time),
        frame.assign(TIME=[datetime.timedelta(hours=hours) for hours in (0, 26, 0)]),
    ):
        assert_allclose(read_dosing_table(given, None, Covariates()).time, [0, 26, 0])
    frame.assign(DATE=stamps.date, TIME=stamps.time).to_excel(tmp_path / "book.xlsx", index=False)
    assert_allclose(read_dosing_table(tmp_path / "book.xlsx", None, Covariates()).time, [0, 26, 0])


def test_times_count_from_a_first_record_that_is_not_fitted(measured):
    seen = measured("ID,TIME,MDV,DV / 1,8:00,100,1 / 1,9:00,101,1 / 1,9:30,0,5 / 2,7:00,0,4")
    assert seen.time.tolist() == [1.5, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("DATE,TIME,AMT / 3/4/2024,8,9 / 3/5/2024,10,0", "column 'DATE'.* day-first"),
        ("DATE,TIME,AMT / 3/25/2024,8,9 / 26/3/2024,10,0", "column 'DATE'.* no date"),
        ("DATE,TIME,AMT / 2023-02-28,8,9 / 2023-02-29,10,0", "row 3, column 'DATE'"),
        ("DATE,TIME,AMT / 2/28,8,9 / 3/1,10,0", "lacks its year"),
        ("DATE,TIME,AMT / 12/31,8,9 / 1/1,10,0", "lacks its year"),
        ("DATE,TIME,AMT / 2024-03-01,8,9 / ,10,0", "row 3, column 'DATE'"),
        ("Date,TIME,AMT / 2024-03-01,0,9 / 2024-03-03,2,0", "hour on each date"),
        ("TIME,AMT / 45376.35,9 / 45377.5,0", "spreadsheet's date"),
        ("ID,TIME,AMT / 1,0,9 / 1,2,0 / Total,2,9", "row 4, column 'ID'"),
        ("Date,TIME,AMT / 2024-03-01,0,9 / 2024-03-02,12,0", "hour on each date"),
        ("DATE=DROP,TIME,AMT / 1,0,9 / 2,26,0", "hour on each date"),
        ("DATE=DROP,TIME,AMT / 3/25/2024,0830,9 / 3/26/2024,1030,0", "hour on each date"),
        ("DATE,TIME,AMT / 3/25/2024,0830,9 / 3/25/2024,1030,0", "hour on each date"),
        ("DATE,TIME,AMT / 3/25/2024,0,9 / 3/26/2024,1560,0", "hour on each date"),
        ("TIME,AMT / 0,9 / 2,0 / 0,9 / 2,0", "row 4, column 'TIME'.* starts the time again"),
        ("ID,TIME,AMT / 1,0,0 / 1,0,9 / 1,2,0 / 1,0,0 / 1,0,5 / 1,2,0", "row 6, column 'TIME'"),
        ("TIME,AMT,AMTU / 0,9,mg / 1,1,g / 2,0,.", "mixes units, 'g' and 'mg'"),
        ("TIME,Time unit,AMT / 0,h,9 / 30,min,0", "mixes units"),
        ("TIME (h),AMT,DUR,DUR_UNIT / 0,9,30,min / 2,0,.,.", "mixes units"),
        ("TIME (min),AMT / 0:00,9 / 1:30,0", "hours and minutes"),
        ("TIME,AMT / 8:00,9 / 8:75,0", "row 3, column 'TIME'"),
        ("TIME,AMT,DUR (min) / 0,9,30", "'DUR \\(min\\)'.* 'TIME' has no unit"),
        ("TIME (h),AMT,DUR (cycles) / 0,9,3", "cannot be converted"),
        ("TIME (h),AMT (mg),RATE (mL/h) / 0,9,3", "cannot be converted"),
        ("TIME (h),AMT (mg/kg),RATE (mg/h) / 0,9,3", "cannot be converted"),
        ("TIME   AMT   DV / 0      9     . / 2            5", "row 3 has 2 cells"),
    ],
)
def test_what_is_unclear_is_refused(records, text, message):
    with pytest.raises(ModelError, match=message):
        records(text)


@pytest.mark.parametrize(
    ("title", "first", "second"),
    [
        ("Sample date", "2024-03-25,8:30", "2024-03-26,10:30"),
        ("DT", "25MAR2024,8", "26MAR2024,10"),
        ("Study day", "1,8:30", "2,10:30"),
        ("DAY", "1,8", "2,10"),
    ],
)
def test_days_under_another_title_are_not_ignored(records, title, first, second):
    text = f"{title},TIME,AMT / {first},9 / {second},0"
    with pytest.raises(ModelError, match=f"each date of column '{title}'"):
        records(text)
    assert records(text, date=title).time.tolist() == [0, 26]
    assert np.ptp(records(text, date=None).time) == 2


@pytest.mark.parametrize(
    ("text", "times"),
    [
        ("DAY,TIME,AMT / 1,0,9 / 1,2,0 / 2,18,0", [0, 2, 18]),
        ("DAY,TIME,AMT,EVID / 1,0,9,1 / 1,2,0,0 / 8,0,9,4 / 8,2,0,0", [0, 2, 0, 2]),
        ("Visit date,TIME,AMT / 2024-03-01,1,9 / 2024-03-08,8,0", [1, 8]),
        ("Birth date,TIME,AMT / 1970-03-01,8:00,9 / 1970-03-01,10:00,0", [0, 2]),
        ("Clock,TIME,AMT / 8:00,1,9 / 10:00,3,0", [1, 3]),
        ("TIME,AMT,note / 1,9,late / 3,0,redrawn on 2024-03-01", [1, 3]),
        ("TIME,AMT,CMT / 0,9,1 / 2,0,1 / 0,9,2 / 2,0,2", [0, 0, 2, 2]),
        ("TIME,AMT,RATE / 0,9,0 / 6,9,0 / 0,9,3 / 7,0,0", [0, 0, 6, 7]),
        ("TIME,AMT,UNIT,AGEU / 0,9,mg,years / 2,0,ng/mL,months", [0, 2]),
    ],
)
def test_days_doses_and_units_that_leave_no_doubt(records, text, times):
    assert records(text).time.tolist() == times


def test_each_output_has_one_unit(measured):
    text = "TIME,AMT,DV,Unit / 0,9,.,mg / 1,0,5,ng/mL / 2,0,4,{}"
    for same in "ng/ml", "ug/L":
        assert measured(text.format(same)).value.tolist() == [5, 4]
    with pytest.raises(ModelError, match="mixes units, 'mg/L' and 'ng/mL'"):
        measured(text.format("mg/L"))


def test_short_rows(measured):
    seen = measured("ID,TIME,AMT,DV / 1,0,9 / 1,2,0,80")
    assert seen.value.tolist() == [80] and seen.records.doses["amount"].tolist() == [9, 0]


def test_sds_and_limits_in_other_units(measured):
    seen = measured("time,DV (mg/L),SD (ng/mL),BLQ,LLOQ (ug/L) / 1,2,100,0,50 / 2,.,100,1,50")
    assert_allclose([seen.value, seen.sigma], [[2, 0.05], [0.1, 0.1]])


@pytest.mark.parametrize(
    ("column", "is_sd"),
    [("111", False), ("110", False), ("000", False), (".11", True), ("555", True)],
)
def test_a_flag_titled_sd(measured, column, is_sd):
    seen = measured("TIME,AMT,DV,SD / 0,9,.,{} / 1,0,5,{} / 2,0,4,{}".format(*column))
    assert pd.notna(seen.sigma).tolist() == [is_sd] * 2


@pytest.mark.parametrize("outputs", [["A"], {"DV": "A"}])
def test_a_zero_in_a_dose_s_row_is_no_measurement_however_the_column_is_named(outputs):
    table = pd.DataFrame({"ID": 1, "TIME": [0, 1], "AMT": [10, 0], "DV": [0, 5]})
    seen = read_observations(table, ["A"], columns=None, outputs=outputs, rows=None)
    assert seen.value.tolist() == [5]
