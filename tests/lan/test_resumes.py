"""Stock clients of a member, while another is down."""

from tests.lan.conftest import TOKEN
from tests.server.helpers import MIB, one_file


def test_a_dead_member_does_not_stop_a_resume(lan, pair):
    (member, other), (url, data) = pair, one_file(lan.hub, 2 * MIB)
    other.kill()
    reply = member.get(url, headers={"Range": f"bytes={MIB}-"}, token=TOKEN)
    assert (reply.status, reply.data == data[MIB:]) == (206, True)
