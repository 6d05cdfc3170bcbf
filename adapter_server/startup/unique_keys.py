"""The start of our YAML loaders."""

import yaml

from adapter_commons.errors import quote


class UniqueKeysLoader(yaml.SafeLoader):
    """Refuses a repeated key, and leaves keys such as `no`, `007` or `1.10` as they were typed."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """A mapping with a `<<` has that anchor's keys afterwards, and may repeat those."""
        if not hasattr(node, "is_checked"):
            node.is_checked, seen = True, set()  # type: ignore[attr-defined]
            for key, _ in node.value:
                if str(key.value) in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{quote(key.value)} is given twice", problem_mark=key.start_mark
                    )
                seen.add(str(key.value))
                if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                    key.tag = self.DEFAULT_SCALAR_TAG
        super().flatten_mapping(node)
