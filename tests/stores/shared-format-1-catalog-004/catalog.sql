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
INSERT INTO public.bucket VALUES ('72d33d7d82c2468b9b6ebff0e3f20cce');
INSERT INTO public.copies VALUES ('187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b-8cba4bcd', '187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b', 'stored', 1798780641);
INSERT INTO public.copies VALUES ('7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd-9b3f4930', '7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd', 'stored', 1798780641);
INSERT INTO public.copies VALUES ('4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197-8981cedd', '4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197', 'stored', 1798780641);
INSERT INTO public.copies VALUES ('4007aabe59a569fad14570dc2ea8853410fa53dc756fc30aee96d78be1431e26-52fc2f7b', '4007aabe59a569fad14570dc2ea8853410fa53dc756fc30aee96d78be1431e26', 'stored', 1798780641);
INSERT INTO public.copies VALUES ('45dec9bffb6d02178c2ada22cb8f4ab5913674f6c1d4506b103e91911b774a28-db21a1b9', '45dec9bffb6d02178c2ada22cb8f4ab5913674f6c1d4506b103e91911b774a28', 'stored', 1798780641);
INSERT INTO public.copies VALUES ('2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86-e42bf660', '2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86', 'stored', 1798780642);
INSERT INTO public.names VALUES ('flagged', 1, 1, 'flag', 'files', 3);
INSERT INTO public.names VALUES ('pair', 1, 1, 'api', NULL, 4);
INSERT INTO public.names VALUES ('removed', NULL, 1, 'api', NULL, 6);
INSERT INTO public.names VALUES ('prefix', 1, 1, 'watch', 'seen', 7);
INSERT INTO public.names VALUES ('table', 1, 1, 'api', NULL, 8);
INSERT INTO public.names VALUES ('a', 2, 3, 'api', NULL, 10);
INSERT INTO public.versions VALUES ('a', 1, '4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798700000, false, NULL, '[]');
INSERT INTO public.versions VALUES ('a', 2, '187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798700000, false, NULL, '[]');
INSERT INTO public.versions VALUES ('flagged', 1, '7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd', 'lora', 'LORA', 1422, 0, 1, '[]', 'flag', 1798700000, false, NULL, '[]');
INSERT INTO public.versions VALUES ('pair', 1, '9eca09dba0a21a9278094a18e36c8dd709b7f22581f13628327bfe5f6498e985', 'pair', 'LORA+PROMPT_TUNING', 2103, 1, 1, '[]', 'api', 1798700000, false, 'flagged@1+a@2', '[{"digest": "7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd", "kind": "lora", "peft_type": "LORA", "size_bytes": 1422, "virtual_tokens": 0, "rank": 1, "warnings": [], "has_chat_template": false, "made_from": null, "parts": []}, {"digest": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "kind": "soft_prompt", "peft_type": "PROMPT_TUNING", "size_bytes": 681, "virtual_tokens": 1, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": []}]');
INSERT INTO public.versions VALUES ('prefix', 1, '4007aabe59a569fad14570dc2ea8853410fa53dc756fc30aee96d78be1431e26', 'prefix', 'LORA', 158, 4, 0, '["\u00e9"]', 'watch', 1798700000, true, NULL, '[]');
INSERT INTO public.versions VALUES ('table', 1, '01c81f6bd56aaf97ff7dfc6e1432b8705e45b37aa2602a46923bf25d8d99b5ef', 'embedding', 'LORA', 1519, 0, 1, '[]', 'api', 1798700000, false, NULL, '[{"digest": "7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd", "kind": "lora", "peft_type": "LORA", "size_bytes": 1422, "virtual_tokens": 0, "rank": 1, "warnings": [], "has_chat_template": false, "made_from": null, "parts": []}, {"digest": "45dec9bffb6d02178c2ada22cb8f4ab5913674f6c1d4506b103e91911b774a28", "kind": "embedding", "peft_type": "LORA", "size_bytes": 97, "virtual_tokens": 0, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": []}]');
INSERT INTO public.versions VALUES ('a', 3, '2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798700000, false, NULL, '[]');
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
