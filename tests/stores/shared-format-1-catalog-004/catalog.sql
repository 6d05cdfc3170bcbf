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
CREATE TABLE public.names (
    name character varying NOT NULL,
    current_version integer,
    last_version integer NOT NULL,
    owner character varying NOT NULL,
    fingerprint character varying,
    revision bigint NOT NULL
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
    parts json DEFAULT '[]'::json NOT NULL
);
INSERT INTO public.alembic_version VALUES ('004');
INSERT INTO public.bucket VALUES ('5fdf3342308a4e0daadb82b2ef04f3f9');
INSERT INTO public.copies VALUES ('4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197-979009f3', '4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197', 'stored', 1798554076);
INSERT INTO public.copies VALUES ('187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b-03826819', '187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b', 'stored', 1798554076);
INSERT INTO public.copies VALUES ('2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86-dbf8fabf', '2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86', 'stored', 1798554076);
INSERT INTO public.copies VALUES ('11b65ae1d02a1e7656c704ce54621f29325d449d7fca3574b7045633131610a8-42982eb7', '11b65ae1d02a1e7656c704ce54621f29325d449d7fca3574b7045633131610a8', 'stored', 1798554077);
INSERT INTO public.copies VALUES ('a6d6117aa6eaaef1ecfedbbe16f80192265bb31003a9b800797c6f5ee3c9b09e-35ac1a4c', 'a6d6117aa6eaaef1ecfedbbe16f80192265bb31003a9b800797c6f5ee3c9b09e', 'stored', 1798554077);
INSERT INTO public.names VALUES ('a', 2, 3, 'api', NULL, 4);
INSERT INTO public.names VALUES ('removed', NULL, 1, 'api', NULL, 6);
INSERT INTO public.names VALUES ('flagged', 1, 1, 'flag', 'files', 7);
INSERT INTO public.names VALUES ('pair', 1, 1, 'api', NULL, 8);
INSERT INTO public.versions VALUES ('a', 1, '4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798554046, false, NULL, '[]');
INSERT INTO public.versions VALUES ('a', 2, '187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798554046, false, NULL, '[]');
INSERT INTO public.versions VALUES ('a', 3, '2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798554046, false, NULL, '[]');
INSERT INTO public.versions VALUES ('flagged', 1, 'a6d6117aa6eaaef1ecfedbbe16f80192265bb31003a9b800797c6f5ee3c9b09e', 'lora', 'LORA', 1934, 0, 1, '[]', 'flag', 1798554046, false, NULL, '[]');
INSERT INTO public.versions VALUES ('pair', 1, 'f0114059d58e7bcdbbf0459e7b11646f7aab74f2544323a03728cadee8b6799e', 'pair', 'LORA+PROMPT_TUNING', 2615, 1, 1, '[]', 'api', 1798554046, false, 'flagged@1+a@2', '[{"digest": "a6d6117aa6eaaef1ecfedbbe16f80192265bb31003a9b800797c6f5ee3c9b09e", "kind": "lora", "peft_type": "LORA", "size_bytes": 1934, "virtual_tokens": 0, "rank": 1, "warnings": [], "has_chat_template": false, "made_from": null, "parts": []}, {"digest": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "kind": "soft_prompt", "peft_type": "PROMPT_TUNING", "size_bytes": 681, "virtual_tokens": 1, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": []}]');
ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.bucket
    ADD CONSTRAINT bucket_pkey PRIMARY KEY (store_id);
ALTER TABLE ONLY public.copies
    ADD CONSTRAINT copies_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.names
    ADD CONSTRAINT names_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.versions
    ADD CONSTRAINT versions_pkey PRIMARY KEY (name, number);
CREATE INDEX ix_copies_digest ON public.copies USING btree (digest);
CREATE INDEX ix_copies_keep_until ON public.copies USING btree (keep_until);
CREATE INDEX ix_names_revision ON public.names USING btree (revision);
CREATE INDEX ix_versions_digest ON public.versions USING btree (digest);
CREATE INDEX ix_versions_kind ON public.versions USING btree (kind);
ALTER TABLE ONLY public.versions
    ADD CONSTRAINT versions_name_fkey FOREIGN KEY (name) REFERENCES public.names(name);
