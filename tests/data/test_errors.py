from dptta_jax.errors import printable


def test_escape_codes_and_undecodable_bytes_are_spelled_out():
    assert printable("a\x1b]0;b\x07\r\x9b\u202e caf\udce9") == r"a\x1b]0;b\x07\r\x9b\u202e caf\udce9"
    assert printable("ε\t图 C:\\é\n") == "ε\t图 C:\\é\n"
