"""The core's protobuf messages as Python classes, built from the descriptors compiled into it."""

from typing import Any

from google.protobuf import descriptor_pool, message_factory

from dryrun import _core

_pool = descriptor_pool.DescriptorPool()
for _file in _core.file_descriptors():
    _pool.AddSerializedFile(_file)


def _message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"dryrun.{name}"))


Catalogue = _message_class("Catalogue")
Probe = _message_class("Probe")
Profile = _message_class("Profile")
RankReport = _message_class("RankReport")
Report = _message_class("Report")
Search = _message_class("Search")
Serving = _message_class("Serving")
Snapshot = _message_class("Snapshot")
SnapshotBlock = _message_class("SnapshotBlock")
TraceEvent = _message_class("TraceEvent")
