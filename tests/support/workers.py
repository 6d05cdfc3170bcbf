"""Variations of the real worker, for --worker-cls."""

from dataclasses import replace

from adapter_server.engine.vllm_worker import AdapterWorker


class V2OnlyWorker(AdapterWorker):
    def load_model(self, *args, **kwargs):
        assert hasattr(self.model_runner, "req_states"), "this is not the V2 runner"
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
