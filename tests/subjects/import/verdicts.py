"""Runs each service of main.conf once, with anycast-healthchecker's own code."""

import json
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

from anycast_healthchecker.servicecheck import ServiceCheck
from anycast_healthchecker.utils import SERVICE_OPTIONS_TYPE, load_configuration

config, _ = load_configuration("main.conf", None, None)


def is_up(name):
    options = {
        key: getattr(config, getter)(name, key)
        for key, getter in SERVICE_OPTIONS_TYPE.items()
        if config.has_option(name, key)
    }
    if options["check_disabled"]:
        return options["on_disabled"] == "advertise"
    service = ServiceCheck(name, options, *[Mock()] * 7)
    return service._ip_assigned() and service._run_check() == 0


names = [name for name in config.sections() if name != "daemon"]
with open("verdicts.json", "w") as file:
    json.dump(dict(zip(names, ThreadPoolExecutor(8).map(is_up, names))), file)
