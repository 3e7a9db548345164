import pytest

from ringwatch.config.settings import SettingsError
from ringwatch.model.health import Cable
from ringwatch.topology.cabling import read_cabling

HEADER = "node,device,switch,switch_port\n"
TABLE = HEADER + "gpu-1,mlx5_0,leaf-ä,1/7\ngpu-2,mlx5_0,leaf-ä,1/8\n"
MINE = (Cable(device="mlx5_0", switch="leaf-ä", switch_port="1/7"),)


@pytest.fixture
def read(tmp_path):
    def read(content, node="gpu-1"):
        file = tmp_path / "cabling.csv"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_cabling(file, node)

    return read


SPELLINGS = {
    "plain": TABLE,
    "Excel's UTF-8": TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel's plain CSV": ("sep=;\n" + TABLE.replace(",", ";")).encode("cp1252"),
    "Excel's Unicode text": TABLE.replace(",", "\t").encode("utf-16"),
    "typed": "# row 4\n\n" + TABLE.replace(",", ", ") + "\n,,,\n",
    "exported": "Port,Switch,Rack,Host Name,Device\n1/7,leaf-ä,r4,GPU-1.example,mlx5_0\n,,r4,gpu-1,ib9",
    "one node's own": "device,switch,switch_port\nmlx5_0,leaf-ä,1/7\n",
    "under a title": "Cabling; hall 2; by device\nExported 2026-03-01,,,\n\n" + TABLE,
    "a line twice": TABLE + "gpu-1,mlx5_0,leaf-ä,1/7\n",
}


@pytest.mark.parametrize("content", SPELLINGS.values(), ids=SPELLINGS)
def test_a_node_gets_its_own_cables(read, content):
    assert read(content) == MINE


def test_a_short_name_matches_a_full_one_but_two_full_names_must_be_equal(read):
    assert read(TABLE, "gpu-1.east.example") == MINE
    assert read(TABLE.replace("gpu-1", "gpu-1.west.example"), "gpu-1.east.example") == ()


MISTAKES = {
    "line 1: the header has no column device": "",
    "line 1: the header has no column switch;": "node,device,leaf,switch_port\n",
    "line 1: the header has no column node; the nearest is 'nodes'": TABLE.replace("node", "nodes"),
    "line 2: the header has the column device twice": "\ndevice," + HEADER,
    "line 3: the switch is empty": "A title\n" + HEADER + "gpu-3,mlx5_0,,9\n",
    "line 4: it has 3 fields, and the header has 4": TABLE + "gpu-3,mlx5_0,leaf\n",
    "line 4: it has 5 fields, and the header has 4": TABLE + "gpu-3,mlx5_0,leaf,1,7\n",
    "line 4: the device is empty": TABLE + "gpu-3,,leaf,9\n",
    "line 4: the switch is empty": TABLE + "gpu-3,mlx5_0,,9\n",
    "line 4: mlx5_0 is cabled elsewhere on line 3": TABLE + "gpu-2,mlx5_0,leaf-b,1/8\n",
    "line 4: this is not CSV": TABLE + 'gpu-3,"mlx5_0,leaf,9\ngpu-4,mlx5_0,leaf,10\n',
    "line 2: the device 'mlx5_0\\u200b' has an invisible": HEADER + "gpu-1,mlx5_0\u200b,leaf,9\n",
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_with_its_line_whichever_node_it_is_about(read, message):
    with pytest.raises(SettingsError) as error:
        read(MISTAKES[message])
    assert f"cabling.csv, {message}" in str(error.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SettingsError, match=r"cannot read the cabling file .*absent\.csv: No such file"):
        read_cabling(tmp_path / "absent.csv", "gpu-1")
