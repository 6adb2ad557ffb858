"""Made-up device trees and packages."""

from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec


def empty_package(name):
    return module_from_spec(ModuleSpec(name, None))


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def trainium(root, instance, chips):
    cores = {f"sys/devices/virtual/neuron_device/neuron{n}/core_count": "2\n" for n in range(chips)}
    nodes = {f"dev/neuron{n}": "" for n in range(chips)}
    return tree(root, {"sys/devices/virtual/dmi/id/product_name": f"{instance}\n", **cores, **nodes})
