"""Variations of the real worker, for --worker-cls."""

import os
from dataclasses import replace
from pathlib import Path

from adapter_server.engine.vllm_worker import AdapterWorker


class V2OnlyWorker(AdapterWorker):
    def load_model(self, *args, **kwargs):
        assert hasattr(self.model_runner, "req_states"), "this is not the V2 runner"
        assert self.scheduler_config.async_scheduling
        super().load_model(*args, **kwargs)


class MisplacingWorker(AdapterWorker):
    """Copies every soft prompt to the batch's first row: right for a request that runs alone."""

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        apply = self._overlay.apply
        self._overlay.apply = lambda spans, embeds: apply(
            [replace(span, batch_row=0) for span in spans], embeds
        )


class SwappingWorker(AdapterWorker):
    """Writes a prefix's keys where its values belong, and the other way round."""

    def start_recording_prefix(self):
        problem = super().start_recording_prefix()
        load = self._prefixes._writer.load
        self._prefixes._writer.load = lambda digest, entries: load(digest, entries.flip(2))
        return problem


class CrampedWorker(AdapterWorker):
    """Has no memory for the activations of more than 100 tokens."""

    def _embed(self, job):
        if len(job.token_ids) > 100:
            raise MemoryError
        return super()._embed(job)


def _reporting(method):
    def call_and_report(self, *args):
        method(self, *args)
        self._report()

    return call_and_report


class ReportingWorker(CrampedWorker):
    """Keeps the digests that its rank holds in a file. The first rank cannot load 7 rows."""

    load_rows = _reporting(AdapterWorker.load_rows)
    drop_rows = _reporting(AdapterWorker.drop_rows)
    add_lora = _reporting(AdapterWorker.add_lora)
    remove_lora = _reporting(AdapterWorker.remove_lora)

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        load = self._overlay.load

        def load_unless_cursed(digest, rows, **options):
            if len(rows) == 7 and self.rank == 0:
                raise MemoryError
            load(digest, rows, **options)

        self._overlay.load = load_unless_cursed

    def _embed(self, job):
        """With 13 tokens, the first rank alone fails, in the middle of the pass."""
        if len(job.token_ids) == 13 and self.rank == 0:

            def fail(*_):
                hook.remove()
                raise MemoryError

            hook = self.get_model().model.layers[1].register_forward_pre_hook(fail)
        return super()._embed(job)

    def _report(self):
        loras = self._lora_manager.list_adapters()
        held = [*self._overlay._host, *self._tables._loaded]
        held += self._prefixes._writer._host if self._prefixes else []
        held += [self._lora_slots._digests.get(lora_id, "") for lora_id in loras]
        Path(os.environ["RANK_REPORTS"], str(os.getpid())).write_text(" ".join(held))
