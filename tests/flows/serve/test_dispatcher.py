import psutil
from prefect import get_client

from trainrelay.flows.serve import dispatcher
from trainrelay.process import fork_server


def test_idle_serve_keeps_its_fork_server_only_for_a_while(project, prefect_url, monkeypatch):
    monkeypatch.setattr(fork_server, "_server", None)  # The other tests' one must stay.
    server = psutil.Process(fork_server.start(import_ahead=()).pid)
    with get_client(sync_client=True) as client:
        idle = dispatcher.Dispatcher(client, [], {})
        idle.poll()
        assert server.is_running()
        monkeypatch.setattr(dispatcher, "_KEEP_FORK_SERVER_SECONDS", 0)
        idle.poll()
    assert not server.is_running()
