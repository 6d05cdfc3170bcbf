CREATE TABLE public.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.bucket (
    store_id character varying NOT NULL
);
CREATE TABLE public.copies (
    key character varying NOT NULL,
    digest character varying NOT NULL,
    state character varying NOT NULL,
    keep_until bigint
);
CREATE TABLE public.events (
    id bigint NOT NULL,
    "time" bigint NOT NULL,
    actor character varying NOT NULL,
    action character varying NOT NULL,
    name character varying NOT NULL,
    before json,
    after json
);
CREATE TABLE public.keys (
    hash character varying NOT NULL,
    name character varying NOT NULL,
    terms json NOT NULL,
    revision bigint NOT NULL
);
CREATE TABLE public.names (
    name character varying NOT NULL,
    current_version integer,
    last_version integer NOT NULL,
    owner character varying NOT NULL,
    fingerprint character varying,
    revision bigint NOT NULL,
    hidden_version integer,
    release json,
    edition bigint
);
CREATE TABLE public.replicas (
    id character varying NOT NULL,
    seen_at bigint NOT NULL,
    report json NOT NULL
);
CREATE TABLE public.usage (
    day date NOT NULL,
    key character varying NOT NULL,
    prefix character varying NOT NULL,
    model character varying NOT NULL,
    writer character varying NOT NULL,
    requests bigint NOT NULL,
    prompt_tokens bigint NOT NULL,
    completion_tokens bigint NOT NULL
);
CREATE TABLE public.versions (
    name character varying NOT NULL,
    number integer NOT NULL,
    digest character varying NOT NULL,
    kind character varying NOT NULL,
    peft_type character varying NOT NULL,
    size_bytes bigint NOT NULL,
    virtual_tokens integer NOT NULL,
    rank integer NOT NULL,
    warnings json NOT NULL,
    origin character varying NOT NULL,
    created_at bigint NOT NULL,
    has_chat_template boolean DEFAULT false NOT NULL,
    made_from character varying,
    parts json DEFAULT '[]'::json NOT NULL,
    replaced integer,
    traits json,
    labels json,
    source character varying,
    added_by character varying
);
INSERT INTO public.alembic_version VALUES ('008');
INSERT INTO public.bucket VALUES ('c3624897f1494cfd956acb4f11e66e8f');
INSERT INTO public.copies VALUES ('187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b-7c4f1f25', '187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b', 'stored', 1798736091);
INSERT INTO public.copies VALUES ('2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86-4cef0eea', '2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86', 'stored', 1798736091);
INSERT INTO public.copies VALUES ('7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd-055f8277', '7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd', 'stored', 1798736091);
INSERT INTO public.copies VALUES ('11b9ae4348f9cf907475bf26a534a70f42823afebaf5699e8a51d613c75e3d36-5c671e3e', '11b9ae4348f9cf907475bf26a534a70f42823afebaf5699e8a51d613c75e3d36', 'stored', 1798736091);
INSERT INTO public.copies VALUES ('4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197-a9bbfed6', '4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197', 'stored', 1798736091);
INSERT INTO public.events VALUES (1, 1798736061, 'api', 'add', 'a', 'null', '{"current": 1, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}');
INSERT INTO public.events VALUES (2, 1798736061, 'api', 'add', 'a', '{"current": 1, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', '{"current": 2, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}');
INSERT INTO public.events VALUES (3, 1798736061, 'api', 'stage', 'a', '{"current": 2, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', '{"current": 2, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "3": "2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {"3": {"eval": "0.9"}}}');
INSERT INTO public.events VALUES (4, 1798736061, 'api', 'update', 'a', '{"current": 2, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "3": "2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', '{"current": 2, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "3": "2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86"}, "aliases": {"next": 3}, "traffic": {"1": 10, "2": 90}, "keep_loaded": true, "labels": {}}');
INSERT INTO public.events VALUES (5, 1798736061, 'flag', 'add', 'flagged', 'null', '{"current": 1, "versions": {"1": "7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}');
INSERT INTO public.events VALUES (6, 1798736061, 'api', 'add', 'dora', 'null', '{"current": 1, "versions": {"1": "11b9ae4348f9cf907475bf26a534a70f42823afebaf5699e8a51d613c75e3d36"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}');
INSERT INTO public.events VALUES (7, 1798736061, 'api', 'add', 'pair', 'null', '{"current": 1, "versions": {"1": "9eca09dba0a21a9278094a18e36c8dd709b7f22581f13628327bfe5f6498e985"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}');
INSERT INTO public.events VALUES (8, 1798736061, 'watch', 'add', 'hidden', 'null', '{"current": 1, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}');
INSERT INTO public.events VALUES (9, 1798736061, 'watch', 'hide', 'hidden', '{"current": 1, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', 'null');
INSERT INTO public.events VALUES (10, 1798736061, 'api', 'add', 'removed', 'null', '{"current": 1, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}');
INSERT INTO public.events VALUES (11, 1798736061, 'api', 'remove', 'removed', '{"current": 1, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', 'null');
INSERT INTO public.events VALUES (12, 1798736061, 'admin', 'create_key', 'k', 'null', '{"name": "k", "prefix": "a/", "role": "use", "max_adapters": null, "max_bytes": null, "max_running": null, "expires_at": null, "created_at": 1798736061, "revoked_at": null}');
INSERT INTO public.keys VALUES ('d85f3bdcdc2d649847938ffff92e2473dbcfb7fbd3185f60db985152643799f7', 'k', '{"name": "k", "prefix": "a/", "role": "use", "max_adapters": null, "max_bytes": null, "max_running": null, "expires_at": null, "created_at": 1798736061, "revoked_at": null}', 1);
INSERT INTO public.names VALUES ('a', 2, 3, 'api', NULL, 4, NULL, '{"aliases": {"next": 3}, "traffic": {"1": 10, "2": 90}, "keep_loaded": true}', 4);
INSERT INTO public.names VALUES ('flagged', 1, 1, 'flag', 'files', 5, NULL, 'null', 1);
INSERT INTO public.names VALUES ('dora', 1, 1, 'api', NULL, 6, NULL, 'null', 1);
INSERT INTO public.names VALUES ('pair', 1, 1, 'api', NULL, 7, NULL, 'null', 1);
INSERT INTO public.names VALUES ('hidden', NULL, 1, 'watch', 'watched', 9, 1, 'null', 2);
INSERT INTO public.names VALUES ('removed', NULL, 1, 'api', NULL, 11, NULL, 'null', 2);
INSERT INTO public.usage VALUES ('2026-12-31', 'admin', '', 'a', 'c2b4483d02bf4b1cbde319819e430c81', 1, 2, 3);
INSERT INTO public.versions VALUES ('a', 1, '4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798736061, false, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "soft_prompt"}', '{}', NULL, 'api');
INSERT INTO public.versions VALUES ('a', 2, '187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798736061, false, NULL, '[]', 1, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "soft_prompt"}', '{}', NULL, 'api');
INSERT INTO public.versions VALUES ('a', 3, '2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798736061, false, NULL, '[]', -1, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "soft_prompt"}', '{"eval": "0.9"}', 'upload', 'api');
INSERT INTO public.versions VALUES ('flagged', 1, '7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd', 'lora', 'LORA', 1422, 0, 1, '[]', 'flag', 1798736061, false, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "lora"}', '{}', NULL, 'flag');
INSERT INTO public.versions VALUES ('dora', 1, '11b9ae4348f9cf907475bf26a534a70f42823afebaf5699e8a51d613c75e3d36', 'lora', 'LORA', 2054, 0, 1, '[]', 'api', 1798736061, false, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": true, "expert_rank": 0, "is_text_only": false, "kind": "lora"}', '{}', NULL, 'api');
INSERT INTO public.versions VALUES ('pair', 1, '9eca09dba0a21a9278094a18e36c8dd709b7f22581f13628327bfe5f6498e985', 'pair', 'LORA+PROMPT_TUNING', 2103, 1, 1, '[]', 'api', 1798736061, false, 'flagged@1+a@2', '[{"digest": "7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd", "kind": "lora", "peft_type": "LORA", "size_bytes": 1422, "virtual_tokens": 0, "rank": 1, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "lora"}}, {"digest": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "kind": "soft_prompt", "peft_type": "PROMPT_TUNING", "size_bytes": 681, "virtual_tokens": 1, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "soft_prompt"}}]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "pair"}', '{}', NULL, 'api');
INSERT INTO public.versions VALUES ('hidden', 1, '4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'watch', 1798736061, false, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "soft_prompt"}', '{}', NULL, 'watch');
ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.bucket
    ADD CONSTRAINT bucket_pkey PRIMARY KEY (store_id);
ALTER TABLE ONLY public.copies
    ADD CONSTRAINT copies_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.keys
    ADD CONSTRAINT keys_pkey PRIMARY KEY (hash);
ALTER TABLE ONLY public.names
    ADD CONSTRAINT names_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.replicas
    ADD CONSTRAINT replicas_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.usage
    ADD CONSTRAINT usage_pkey PRIMARY KEY (day, key, prefix, model, writer);
ALTER TABLE ONLY public.versions
    ADD CONSTRAINT versions_pkey PRIMARY KEY (name, number);
CREATE INDEX ix_copies_digest ON public.copies USING btree (digest);
CREATE INDEX ix_copies_keep_until ON public.copies USING btree (keep_until);
CREATE INDEX ix_events_name_id ON public.events USING btree (name, id);
CREATE INDEX ix_keys_name ON public.keys USING btree (name);
CREATE INDEX ix_keys_revision ON public.keys USING btree (revision);
CREATE INDEX ix_names_revision ON public.names USING btree (revision);
CREATE INDEX ix_versions_digest ON public.versions USING btree (digest);
CREATE INDEX ix_versions_kind ON public.versions USING btree (kind);
ALTER TABLE ONLY public.versions
    ADD CONSTRAINT versions_name_fkey FOREIGN KEY (name) REFERENCES public.names(name);
