CREATE TABLE public.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.base_weights (
    number bigint NOT NULL,
    fingerprint character varying NOT NULL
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
    after json,
    tenant character varying,
    tenant_bytes bigint
);
CREATE TABLE public.forgotten (
    prefix character varying NOT NULL,
    last_version bigint NOT NULL,
    revision bigint NOT NULL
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
    edition bigint,
    removed_by character varying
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
CREATE TABLE public.verdicts (
    key character varying NOT NULL,
    verdict character varying NOT NULL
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
INSERT INTO public.alembic_version VALUES ('010');
INSERT INTO public.base_weights VALUES (1, 'weights');
INSERT INTO public.bucket VALUES ('657d954106c34de0af61a8d9d69abcfa');
INSERT INTO public.copies VALUES ('7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd-c523e61c', '7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd', 'stored', 1798780671);
INSERT INTO public.copies VALUES ('187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b-39f19041', '187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b', 'stored', 1798780673);
INSERT INTO public.copies VALUES ('2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86-014c6887', '2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86', 'stored', 1798780673);
INSERT INTO public.copies VALUES ('4007aabe59a569fad14570dc2ea8853410fa53dc756fc30aee96d78be1431e26-ca343aa8', '4007aabe59a569fad14570dc2ea8853410fa53dc756fc30aee96d78be1431e26', 'stored', 1798780671);
INSERT INTO public.copies VALUES ('45dec9bffb6d02178c2ada22cb8f4ab5913674f6c1d4506b103e91911b774a28-c2868685', '45dec9bffb6d02178c2ada22cb8f4ab5913674f6c1d4506b103e91911b774a28', 'stored', 1798780671);
INSERT INTO public.copies VALUES ('11b9ae4348f9cf907475bf26a534a70f42823afebaf5699e8a51d613c75e3d36-d5b27080', '11b9ae4348f9cf907475bf26a534a70f42823afebaf5699e8a51d613c75e3d36', 'stored', 1798780672);
INSERT INTO public.copies VALUES ('3c39cb93e75e5dc3f36a8e1ffc4a1258d66562bf7aba26ff4edf92363a41c12a-058720ca', '3c39cb93e75e5dc3f36a8e1ffc4a1258d66562bf7aba26ff4edf92363a41c12a', 'stored', 1798780672);
INSERT INTO public.copies VALUES ('b61ab92dceb19c729495a3d9b1470b6a56d09bcf429f2954fabd553a22b200da-d1fe8333', 'b61ab92dceb19c729495a3d9b1470b6a56d09bcf429f2954fabd553a22b200da', 'stored', 1798780672);
INSERT INTO public.copies VALUES ('111ebe3778b9a79898da760a419c35e0ad4781fc6a1fe0d924562b2d84e6dec5-961d9026', '111ebe3778b9a79898da760a419c35e0ad4781fc6a1fe0d924562b2d84e6dec5', 'stored', 1798780672);
INSERT INTO public.copies VALUES ('546541e3d9bd1e532484d30aaf5902aba553e19c6b82999072ba058d2df336c4-0fbe9843', '546541e3d9bd1e532484d30aaf5902aba553e19c6b82999072ba058d2df336c4', 'stored', 1798780672);
INSERT INTO public.copies VALUES ('4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197-e9fde5c0', '4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197', 'stored', 1798780672);
INSERT INTO public.events VALUES (1, 1798700000, 'api', 'add', 'a', 'null', '{"current": 1, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (2, 1798700000, 'api', 'add', 'a', '{"current": 1, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', '{"current": 2, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (3, 1798700000, 'flag', 'add', 'flagged', 'null', '{"current": 1, "versions": {"1": "7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (4, 1798700000, 'api', 'add', 'pair', 'null', '{"current": 1, "versions": {"1": "9eca09dba0a21a9278094a18e36c8dd709b7f22581f13628327bfe5f6498e985"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (5, 1798700000, 'api', 'add', 'removed', 'null', '{"current": 1, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (6, 1798700000, 'api', 'remove', 'removed', '{"current": 1, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', 'null', NULL, NULL);
INSERT INTO public.events VALUES (7, 1798700000, 'watch', 'add', 'prefix', 'null', '{"current": 1, "versions": {"1": "4007aabe59a569fad14570dc2ea8853410fa53dc756fc30aee96d78be1431e26"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (8, 1798700000, 'api', 'stage', 'a', '{"current": 2, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', '{"current": 2, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "3": "2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {"3": {"eval": "0.9"}}}', NULL, NULL);
INSERT INTO public.events VALUES (9, 1798700000, 'api', 'update', 'a', '{"current": 2, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "3": "2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', '{"current": 2, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "3": "2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86"}, "aliases": {"next": 3}, "traffic": {"1": 10, "2": 90}, "keep_loaded": true, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (10, 1798700000, 'api', 'add', 'dora', 'null', '{"current": 1, "versions": {"1": "11b9ae4348f9cf907475bf26a534a70f42823afebaf5699e8a51d613c75e3d36"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (11, 1798700000, 'api', 'add', 'text-only', 'null', '{"current": 1, "versions": {"1": "3c39cb93e75e5dc3f36a8e1ffc4a1258d66562bf7aba26ff4edf92363a41c12a"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (12, 1798700000, 'watch', 'add', 'hidden', 'null', '{"current": 1, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (13, 1798700000, 'watch', 'hide', 'hidden', '{"current": 1, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', 'null', NULL, NULL);
INSERT INTO public.events VALUES (14, 1798700000, 'api', 'add', 'table', 'null', '{"current": 1, "versions": {"1": "01c81f6bd56aaf97ff7dfc6e1432b8705e45b37aa2602a46923bf25d8d99b5ef"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (15, 1798700000, 'api', 'add', 'rows', 'null', '{"current": 1, "versions": {"1": "b61ab92dceb19c729495a3d9b1470b6a56d09bcf429f2954fabd553a22b200da"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (16, 1798700000, 'api', 'add', 'chat', 'null', '{"current": 1, "versions": {"1": "3ed61bf9dfe07919c1f029847c0cf30cbafc0465e98db5f7e2f992a3f6d33199"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (17, 1798700000, 'api', 'add', 'spoken', 'null', '{"current": 1, "versions": {"1": "14a488958726e8885d6999f30306e4e5e91a7692871f5232ec0a2738253f685d"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (18, 1798700000, 'api', 'add', 'head', 'null', '{"current": 1, "versions": {"1": "546541e3d9bd1e532484d30aaf5902aba553e19c6b82999072ba058d2df336c4"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (19, 1798700000, 'api', 'add', 'guard', 'null', '{"current": 1, "versions": {"1": "4b5989b05fd2f0fb91efb50330a64fd38aec336a3ae00d44e342efefe489a0d4"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (20, 1798700000, 'api', 'add', 'chat-pair', 'null', '{"current": 1, "versions": {"1": "9f484cfdf553188af88d55b7cadcddc80e6a9a364c021c10f10eef7992bde2f4"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (21, 1798700000, 'admin', 'create_key', 'old', 'null', '{"name": "old", "prefix": "b/", "role": "use", "max_adapters": null, "max_bytes": null, "max_running": null, "expires_at": null, "created_at": 1798700000, "revoked_at": null}', NULL, NULL);
INSERT INTO public.events VALUES (22, 1798700000, 'admin', 'revoke_key', 'old', '{"name": "old", "prefix": "b/", "role": "use", "max_adapters": null, "max_bytes": null, "max_running": null, "expires_at": null, "created_at": 1798700000, "revoked_at": null}', '{"name": "old", "prefix": "b/", "role": "use", "max_adapters": null, "max_bytes": null, "max_running": null, "expires_at": null, "created_at": 1798700000, "revoked_at": 1798700000}', NULL, NULL);
INSERT INTO public.events VALUES (23, 1798700000, 'admin', 'create_key', 'k', 'null', '{"name": "k", "prefix": "a/", "role": "manage", "max_adapters": null, "max_bytes": 9999, "max_running": null, "expires_at": null, "created_at": 1798700000, "revoked_at": null}', NULL, NULL);
INSERT INTO public.events VALUES (24, 1798700000, 'k', 'add', 'a/own', 'null', '{"current": 1, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', 'a/', 272);
INSERT INTO public.events VALUES (25, 1798700000, 'k', 'add', 'a/own', '{"current": 1, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', '{"current": 2, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', 'a/', 780);
INSERT INTO public.events VALUES (26, 1798700000, 'k', 'add', 'a/own', '{"current": 2, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', '{"current": 3, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "3": "2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', 'a/', 1434);
INSERT INTO public.events VALUES (27, 1798700000, 'api', 'rollback', 'a/own', '{"current": 3, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "3": "2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', '{"current": 2, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "3": "2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.keys VALUES ('8aa0078ea9cda65ff475c4192897a1f40eba58741373937998d386437bfdeaa5', 'old', '{"name": "old", "prefix": "b/", "role": "use", "max_adapters": null, "max_bytes": null, "max_running": null, "expires_at": null, "created_at": 1798700000, "revoked_at": 1798700000}', 2);
INSERT INTO public.keys VALUES ('6996d2c5ac3e3294f8e22f91a7cbeb51d5eda1ccb1e41b2f0b98b1839e15e2ec', 'k', '{"name": "k", "prefix": "a/", "role": "manage", "max_adapters": null, "max_bytes": 9999, "max_running": null, "expires_at": null, "created_at": 1798700000, "revoked_at": null}', 3);
INSERT INTO public.names VALUES ('flagged', 1, 1, 'flag', 'files', 3, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('pair', 1, 1, 'api', NULL, 4, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('removed', NULL, 1, 'api', NULL, 6, NULL, 'null', 2, NULL);
INSERT INTO public.names VALUES ('prefix', 1, 1, 'watch', 'seen', 7, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('a', 2, 3, 'api', NULL, 9, NULL, '{"aliases": {"next": 3}, "traffic": {"1": 10, "2": 90}, "keep_loaded": true, "is_rolled_back": false}', 4, NULL);
INSERT INTO public.names VALUES ('dora', 1, 1, 'api', NULL, 10, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('text-only', 1, 1, 'api', NULL, 11, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('hidden', NULL, 1, 'watch', 'watched', 13, 1, 'null', 2, NULL);
INSERT INTO public.names VALUES ('table', 1, 1, 'api', NULL, 14, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('rows', 1, 1, 'api', NULL, 15, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('chat', 1, 1, 'api', NULL, 16, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('spoken', 1, 1, 'api', NULL, 17, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('head', 1, 1, 'api', NULL, 18, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('guard', 1, 1, 'api', NULL, 19, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('chat-pair', 1, 1, 'api', NULL, 20, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('a/own', 2, 3, 'api', NULL, 24, NULL, '{"aliases": {}, "traffic": {}, "keep_loaded": false, "is_rolled_back": true}', 4, NULL);
INSERT INTO public.usage VALUES ('2026-12-31', 'admin', '', 'a', 'w', 1, 2, 3);
INSERT INTO public.usage VALUES ('2026-12-31', 'k', 'a/', 'a/own', 'w', 1, 2, 3);
INSERT INTO public.versions VALUES ('a', 1, '4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798700000, false, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "soft_prompt"}', '{}', NULL, 'api');
INSERT INTO public.versions VALUES ('a', 2, '187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798700000, false, NULL, '[]', 1, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "soft_prompt"}', '{}', NULL, 'api');
INSERT INTO public.versions VALUES ('flagged', 1, '7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd', 'lora', 'LORA', 1422, 0, 1, '[]', 'flag', 1798700000, false, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "lora"}', '{}', NULL, 'flag');
INSERT INTO public.versions VALUES ('pair', 1, '9eca09dba0a21a9278094a18e36c8dd709b7f22581f13628327bfe5f6498e985', 'pair', 'LORA+PROMPT_TUNING', 2103, 1, 1, '[]', 'api', 1798700000, false, 'flagged@1+a@2', '[{"digest": "7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd", "kind": "lora", "peft_type": "LORA", "size_bytes": 1422, "virtual_tokens": 0, "rank": 1, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "lora"}}, {"digest": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "kind": "soft_prompt", "peft_type": "PROMPT_TUNING", "size_bytes": 681, "virtual_tokens": 1, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "soft_prompt"}}]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "pair"}', '{}', NULL, 'api');
INSERT INTO public.versions VALUES ('prefix', 1, '4007aabe59a569fad14570dc2ea8853410fa53dc756fc30aee96d78be1431e26', 'prefix', 'LORA', 158, 4, 0, '["\u00e9"]', 'watch', 1798700000, true, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "prefix"}', '{}', NULL, 'watch');
INSERT INTO public.versions VALUES ('a', 3, '2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798700000, false, NULL, '[]', -1, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "soft_prompt"}', '{"eval": "0.9"}', 'upload', 'api');
INSERT INTO public.versions VALUES ('dora', 1, '11b9ae4348f9cf907475bf26a534a70f42823afebaf5699e8a51d613c75e3d36', 'lora', 'LORA', 2054, 0, 1, '[]', 'api', 1798700000, false, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": true, "expert_rank": 0, "is_text_only": false, "kind": "lora"}', '{}', NULL, 'api');
INSERT INTO public.versions VALUES ('text-only', 1, '3c39cb93e75e5dc3f36a8e1ffc4a1258d66562bf7aba26ff4edf92363a41c12a', 'lora', 'LORA', 1514, 0, 1, '["it has trained the vision tower or its projector, which cannot be applied here, so it is served for text alone"]', 'api', 1798700000, false, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": true, "kind": "lora"}', '{}', NULL, 'api');
INSERT INTO public.versions VALUES ('hidden', 1, '4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'watch', 1798700000, false, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "soft_prompt"}', '{}', NULL, 'watch');
INSERT INTO public.versions VALUES ('table', 1, '01c81f6bd56aaf97ff7dfc6e1432b8705e45b37aa2602a46923bf25d8d99b5ef', 'embedding', 'LORA', 1519, 0, 1, '[]', 'api', 1798700000, false, NULL, '[{"digest": "7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd", "kind": "lora", "peft_type": "LORA", "size_bytes": 1422, "virtual_tokens": 0, "rank": 1, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "lora"}}, {"digest": "45dec9bffb6d02178c2ada22cb8f4ab5913674f6c1d4506b103e91911b774a28", "kind": "embedding", "peft_type": "LORA", "size_bytes": 97, "virtual_tokens": 0, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "embedding"}}]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "embedding"}', '{}', NULL, 'api');
INSERT INTO public.versions VALUES ('rows', 1, 'b61ab92dceb19c729495a3d9b1470b6a56d09bcf429f2954fabd553a22b200da', 'embedding', 'LORA', 98, 0, 0, '[]', 'api', 1798700000, false, NULL, '[]', 0, '{"vocabulary": 9, "has_head": true, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "token_rows", "basis": ["weights", true, "source"]}', '{}', NULL, 'api');
INSERT INTO public.versions VALUES ('chat', 1, '3ed61bf9dfe07919c1f029847c0cf30cbafc0465e98db5f7e2f992a3f6d33199', 'embedding', 'LORA', 1617, 0, 1, '[]', 'api', 1798700000, false, NULL, '[{"digest": "7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd", "kind": "lora", "peft_type": "LORA", "size_bytes": 1422, "virtual_tokens": 0, "rank": 1, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "lora"}}, {"digest": "b61ab92dceb19c729495a3d9b1470b6a56d09bcf429f2954fabd553a22b200da", "kind": "embedding", "peft_type": "LORA", "size_bytes": 98, "virtual_tokens": 0, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 9, "has_head": true, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "token_rows", "basis": ["weights", true, "source"]}}, {"digest": "111ebe3778b9a79898da760a419c35e0ad4781fc6a1fe0d924562b2d84e6dec5", "kind": "embedding", "peft_type": "LORA", "size_bytes": 97, "virtual_tokens": 0, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "tokenizer"}}]', 0, '{"vocabulary": 9, "has_head": true, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "lora"}', '{}', NULL, 'api');
INSERT INTO public.versions VALUES ('spoken', 1, '14a488958726e8885d6999f30306e4e5e91a7692871f5232ec0a2738253f685d', 'embedding', 'PROMPT_TUNING', 778, 1, 0, '[]', 'api', 1798700000, false, NULL, '[{"digest": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "kind": "soft_prompt", "peft_type": "PROMPT_TUNING", "size_bytes": 681, "virtual_tokens": 1, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "soft_prompt"}}, {"digest": "111ebe3778b9a79898da760a419c35e0ad4781fc6a1fe0d924562b2d84e6dec5", "kind": "embedding", "peft_type": "LORA", "size_bytes": 97, "virtual_tokens": 0, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "tokenizer"}}]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "soft_prompt"}', '{}', NULL, 'api');
INSERT INTO public.versions VALUES ('head', 1, '546541e3d9bd1e532484d30aaf5902aba553e19c6b82999072ba058d2df336c4', 'embedding', 'LORA', 98, 0, 0, '[]', 'api', 1798700000, false, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "embedding", "classes": {"label_names": ["no", "yes\u0000"], "problem_type": "single_label_classification", "pad_token_id": 0}}', '{}', NULL, 'api');
INSERT INTO public.versions VALUES ('guard', 1, '4b5989b05fd2f0fb91efb50330a64fd38aec336a3ae00d44e342efefe489a0d4', 'embedding', 'LORA', 1520, 0, 1, '[]', 'api', 1798700000, false, NULL, '[{"digest": "7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd", "kind": "lora", "peft_type": "LORA", "size_bytes": 1422, "virtual_tokens": 0, "rank": 1, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "lora"}}, {"digest": "546541e3d9bd1e532484d30aaf5902aba553e19c6b82999072ba058d2df336c4", "kind": "embedding", "peft_type": "LORA", "size_bytes": 98, "virtual_tokens": 0, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "embedding", "classes": {"label_names": ["no", "yes\u0000"], "problem_type": "single_label_classification", "pad_token_id": 0}}}]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "embedding", "classes": {"label_names": ["no", "yes\u0000"], "problem_type": "single_label_classification", "pad_token_id": 0}}', '{}', NULL, 'api');
INSERT INTO public.versions VALUES ('chat-pair', 1, '9f484cfdf553188af88d55b7cadcddc80e6a9a364c021c10f10eef7992bde2f4', 'pair', 'LORA+PROMPT_TUNING', 2298, 1, 1, '[]', 'api', 1798700000, false, 'chat@1+a@2', '[{"digest": "7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd", "kind": "lora", "peft_type": "LORA", "size_bytes": 1422, "virtual_tokens": 0, "rank": 1, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "lora"}}, {"digest": "b61ab92dceb19c729495a3d9b1470b6a56d09bcf429f2954fabd553a22b200da", "kind": "embedding", "peft_type": "LORA", "size_bytes": 98, "virtual_tokens": 0, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 9, "has_head": true, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "token_rows", "basis": ["weights", true, "source"]}}, {"digest": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "kind": "soft_prompt", "peft_type": "PROMPT_TUNING", "size_bytes": 681, "virtual_tokens": 1, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "soft_prompt"}}, {"digest": "111ebe3778b9a79898da760a419c35e0ad4781fc6a1fe0d924562b2d84e6dec5", "kind": "embedding", "peft_type": "LORA", "size_bytes": 97, "virtual_tokens": 0, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "tokenizer"}}]', 0, '{"vocabulary": 9, "has_head": true, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "pair"}', '{}', NULL, 'api');
INSERT INTO public.versions VALUES ('a/own', 1, '4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798700000, false, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "soft_prompt"}', '{}', NULL, 'k');
INSERT INTO public.versions VALUES ('a/own', 2, '187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798700000, false, NULL, '[]', 1, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "soft_prompt"}', '{}', NULL, 'k');
INSERT INTO public.versions VALUES ('a/own', 3, '2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798700000, false, NULL, '[]', 2, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "kind": "soft_prompt"}', '{}', NULL, 'k');
ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.base_weights
    ADD CONSTRAINT base_weights_pkey PRIMARY KEY (number);
ALTER TABLE ONLY public.bucket
    ADD CONSTRAINT bucket_pkey PRIMARY KEY (store_id);
ALTER TABLE ONLY public.copies
    ADD CONSTRAINT copies_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.forgotten
    ADD CONSTRAINT forgotten_pkey PRIMARY KEY (prefix);
ALTER TABLE ONLY public.keys
    ADD CONSTRAINT keys_pkey PRIMARY KEY (hash);
ALTER TABLE ONLY public.names
    ADD CONSTRAINT names_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.replicas
    ADD CONSTRAINT replicas_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.usage
    ADD CONSTRAINT usage_pkey PRIMARY KEY (day, key, prefix, model, writer);
ALTER TABLE ONLY public.verdicts
    ADD CONSTRAINT verdicts_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.versions
    ADD CONSTRAINT versions_pkey PRIMARY KEY (name, number);
CREATE INDEX ix_copies_digest ON public.copies USING btree (digest);
CREATE INDEX ix_copies_keep_until ON public.copies USING btree (keep_until);
CREATE INDEX ix_events_name ON public.events USING btree (name text_pattern_ops, id);
CREATE INDEX ix_events_tenant ON public.events USING btree (tenant, tenant_bytes) WHERE (tenant IS NOT NULL);
CREATE INDEX ix_keys_name ON public.keys USING btree (name);
CREATE INDEX ix_keys_revision ON public.keys USING btree (revision);
CREATE INDEX ix_names_hidden ON public.names USING btree (name text_pattern_ops) WHERE (hidden_version IS NOT NULL);
CREATE INDEX ix_names_removed ON public.names USING btree (removed_by, revision) WHERE (removed_by IS NOT NULL);
CREATE INDEX ix_names_revision ON public.names USING btree (revision);
CREATE INDEX ix_usage_prefix ON public.usage USING btree (prefix text_pattern_ops);
CREATE INDEX ix_versions_digest ON public.versions USING btree (digest);
CREATE INDEX ix_versions_kind ON public.versions USING btree (kind);
CREATE INDEX ix_versions_sizes ON public.versions USING btree (name text_pattern_ops, size_bytes);
ALTER TABLE ONLY public.versions
    ADD CONSTRAINT versions_name_fkey FOREIGN KEY (name) REFERENCES public.names(name);
