"""Every kind of live component that relight can save and restore. A new kind is one module and one line here."""

from relight._data.loader_adapter import LoaderAdapter
from relight._state.adapter_interface import AdapterTable
from relight._state.adapters import file_hooks, generator, module, optimizer, scheduler, stateful, third_party_loaders

ADAPTERS = AdapterTable(
    [
        module,
        optimizer,
        scheduler,
        generator,
        third_party_loaders,
        LoaderAdapter(),
        file_hooks,
        stateful,  # last, because it takes anything that has `state_dict` and `load_state_dict`
    ]
)
