"""Dosages, PLINK's files, and the pairs that reach a threshold."""

import pickle
import tracemalloc

import numpy as np
import pytest

import zenjit as zj
from tests.support import assert_same_bits, guarded
from tests.support.genomics_reference import correlations, hits, packed
from tests.support.internals import fenced
from zenjit.genomics import ccc, ccc_pairs, ccc_tally, from_dosages, read_bed

FAM = "".join(f"family{n} person{n} 0 0 {1 + n % 2} -9\n" for n in range(7))
BIM = "".join(f"1\trs{n}\t0\t{1000 * n}\tA\tG\n" for n in range(5))


def codes_of(dosages):
    return np.array([0, 1, 3, 2], np.uint8)[dosages]  # -1 is missing


def write_bed(folder, dosages, fam=FAM, bim=BIM, head=b"\x6c\x1b\x01"):
    (folder / "study.v1.bed").write_bytes(head + packed(np.array([3, 2, 0, 1])[dosages]).tobytes())
    for end, text in (("fam", fam), ("bim", bim)):
        (folder / f"study.v1.{end}").write_bytes(text.encode() if isinstance(text, str) else text)
    return folder / "study.v1.bed"


@pytest.fixture
def dosages(rng):
    return rng.integers(-1, 3, (5, 7))


def test_dosages_become_codes(vector_width, rng):
    for people in (1, 31, 32, 203):
        whole = rng.integers(-1, 3, (6, people)).astype(np.int8)
        floats = np.where(whole < 0, np.nan, whole).astype(np.float32)
        masked = np.ma.masked_array(np.where(whole < 0, np.int8(9), whole), whole < 0)
        for given in (guarded(whole), np.where(whole < 0, np.int8(-127), whole), guarded(floats), masked):
            assert_same_bits(np.asarray(from_dosages(given)), codes_of(whole))


def test_dosages_of_any_layout_and_type(rng):
    people_first = rng.integers(0, 3, (50, 9))
    for given in (people_first.T, people_first.T.astype(np.float64), people_first.T.astype(np.uint8).tolist()):
        assert_same_bits(np.asarray(from_dosages(given)), codes_of(people_first.T))
    assert from_dosages(np.zeros((0, 5))).shape == (0, 5) and ccc(from_dosages(np.zeros((2, 0)))).shape == (2, 2, 2, 2)


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ([[0, 1], [2, 3]], ValueError, r"dosages\[1, 1\] is 3; each must be 0, 1 or 2"),
        ([[0, 256 + 1]], ValueError, "is 257"),
        ([[np.nan, 0.97]], ValueError, r"dosages\[0, 1\] is 0.97"),
        ([[1 + 1e-12]], ValueError, "is 1.000000000001"),
        ([[np.inf]], ValueError, "is inf"),
        ([0, 1], ValueError, r"\[markers, people\]"),
        ([["0"]], TypeError, "dosages"),
    ],
)
def test_bad_dosages(given, error, words):
    with pytest.raises(error, match=words):
        from_dosages(given)


def test_a_missing_genotype_is_found_anywhere(vector_width):
    for people in (1, 4, 7, 300):
        for place in {0, people // 2, people - 1}:
            dosages = np.full((3, people), 1, np.int8)
            dosages[1, place] = -1
            genotypes = from_dosages(dosages)
            assert genotypes.missing and not genotypes[::2].missing and genotypes[1].missing


def test_genotypes_go_where_codes_do(tmp_path, rng, dosages):
    codes, plain = codes_of(dosages), rng.integers(0, 4, (3, 7), np.uint8)
    tally, metric = correlations(codes, codes, True)
    for genotypes in (from_dosages(dosages), read_bed(write_bed(tmp_path, dosages))):
        assert (genotypes.shape, genotypes.fields, genotypes.missing) == ((5, 7), 7, True)
        assert_same_bits(np.asarray(pickle.loads(pickle.dumps(genotypes))), codes)
        assert_same_bits(ccc_tally(genotypes), tally)
        np.testing.assert_allclose(ccc(genotypes[[4, 0]], genotypes[1:]), metric[[4, 0], 1:], rtol=1e-14)
        # Beside them, a plain 2 is still one allele.
        expected = correlations(codes, np.where(plain == 2, 1, plain), True)[0]
        assert_same_bits(ccc_tally(genotypes, plain), expected)
        assert_same_bits(ccc_tally(genotypes, packed(plain), fields=7), expected)
        with pytest.raises(ValueError, match="left has 7 people"):
            ccc(genotypes, fields=8)
        with pytest.raises(IndexError, match="markers"):
            genotypes[:, :3]


def test_a_bed_file_is_read_as_its_format_says(tmp_path):
    path = write_bed(tmp_path, np.zeros((1, 7), int), bim="X rs7 0 5 A C\n")
    path.write_bytes(b"\x6c\x1b\x01" + bytes([0b11_10_01_00, 0b01_00_11_11]))  # the last two bits are padding
    genotypes = read_bed(str(path.with_suffix("")))
    assert np.asarray(genotypes).tolist() == codes_of([[2, -1, 1, 0, 0, 0, 2]]).tolist()
    assert genotypes.names.tolist() == ["rs7"]
    path = write_bed(tmp_path, np.zeros((5, 7), int))
    assert not read_bed(path).missing and read_bed(path)[3:].names.tolist() == ["rs3", "rs4"]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.rstrip().replace("family3", "#N/A"),
        lambda text: "# a comment\n\n" + text + "\t\t\t\t\t\n \n",
        lambda text: text.replace("\t", "   ").replace("\n", " \n"),
        lambda text: text.replace(" ", "\t").replace("person", "van der ").replace("\n", "\t\t\n"),
        lambda text: "".join(" ".join(f'"{cell}"' for cell in line.split()) + "\n" for line in text.splitlines()),
    ],
)
def test_text_files_as_people_save_them(tmp_path, dosages, saved):
    genotypes = read_bed(write_bed(tmp_path, dosages, saved(FAM), saved(BIM)))
    assert genotypes.names.tolist() == [f"rs{n}" for n in range(5)]
    assert_same_bits(np.asarray(genotypes), codes_of(dosages))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ({"head": b"chr"}, "not a PLINK 1 .bed"),
        ({"head": b"\x6c\x1b\x00"}, "by person"),
        ({"head": b"\x6c\x1b\x01\x00"}, "length of 14 bytes.*need 13"),
        ({"bim": BIM + BIM}, "10 markers"),
        ({"fam": "FID IID PAT MAT SEX PHENO\n" + FAM}, r"\.fam, line 1 looks like a heading"),
        ({"bim": "CHR SNP CM BP A1 A2\n" + BIM}, r"\.bim, line 1 has 'BP' for a position"),
        ({"bim": BIM.replace("rs0", "")}, "line 1 has 5 columns"),
        ({"fam": FAM.replace(" ", ",")}, "line 1 has 1 column;"),
        ({"fam": FAM + "and one more line of seven words\n"}, "line 8 has 7 columns"),
        ({"fam": FAM.encode("utf-16")}, "UTF-8"),
    ],
)
def test_damaged_files_are_named(tmp_path, dosages, damage, words):
    with pytest.raises(ValueError, match=words) as caught:
        read_bed(write_bed(tmp_path, dosages, **damage))
    assert "study.v1." in str(caught.value)


@pytest.mark.parametrize("missing", [False, True])
def test_pairs_are_the_entries_that_reach_the_threshold(vector_width, rng, missing):
    left, right = (rng.integers(0, 4, (n, 37), np.uint8) for n in (23, 10))
    left[3] = 2
    for other in (right, None):
        metric = ccc(left, other, missing=missing)
        np.testing.assert_allclose(metric, correlations(left, left if other is None else other, missing)[1], rtol=1e-14)
        for threshold in (metric[1, 5, 1, 0], 0, -np.inf, 9):  # one that is reached exactly; all; none
            with fenced("end"):
                found = ccc_pairs(guarded(left), other, threshold=threshold, missing=missing)
            assert found.dtype.names == ("i", "j", "a", "b", "ccc")
            assert found.tolist() == hits(metric, threshold, upper=other is None)


def planted(rng, markers):
    """Markers of 200 people, and the pairs that are copies of each other."""
    dosages, copies = rng.integers(0, 3, (markers, 200), np.int8), [(2, 7), (2, markers - 1), (7, markers - 1)]
    dosages[[2, 7, -1]] = 2 * (np.arange(200) % 2)
    dosages[[2047, 2048]] = 2 * (np.arange(200) // 100)
    return dosages, [*copies, (2047, 2048)]


@pytest.mark.parametrize("missing", [False, True])
def test_pairs_of_many_tiles_take_little_memory(rng, missing):
    dosages, copies = planted(rng, 8500)
    dosages[5, 5] = -missing
    genotypes = from_dosages(dosages)
    ccc_pairs(genotypes[:9], threshold=0)
    tracemalloc.start()
    found = ccc_pairs(genotypes, threshold=0.99)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found[["i", "j", "a", "b"]].tolist() == [(i, j, a, a) for i, j in copies for a in (0, 1)]
    assert found["ccc"] == pytest.approx(1, abs=1e-15) and peak < 100 << 20


def test_a_bad_code_in_a_later_tile_is_named():
    codes = np.zeros((4200, 1), np.uint8)
    codes[4150] = 4
    with pytest.raises(ValueError, match=r"left\[4150\] holds a code"):
        ccc_pairs(codes, threshold=9)
    with pytest.raises(ValueError, match="threshold must be a number"):
        ccc_pairs(codes, threshold=np.nan)
    with pytest.raises(TypeError, match="depends on the data"):
        zj.jit(lambda x: ccc_pairs(x, threshold=1))(codes[:5])


def test_pairs_on_dask(rng):
    da = pytest.importorskip("dask.array")
    genotypes = from_dosages(rng.integers(-1, 3, (50, 41), np.int8))
    spread, codes = genotypes.to_dask(16), da.from_array(np.asarray(genotypes), chunks=(20, 30))
    assert_same_bits(ccc(spread[5:]).compute(), ccc(genotypes[5:]))
    for left, right in ((spread, None), (codes, None), (spread, genotypes[7:]), (genotypes, spread[7:])):
        found = ccc_pairs(left, right, threshold=0.6, missing=True)
        expected = ccc_pairs(genotypes, right and genotypes[7:], threshold=0.6)
        assert isinstance(found, da.Array) and found.compute().tolist() == expected.tolist() != []
