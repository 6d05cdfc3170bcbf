CREATE TABLE public.adapter_versions (
    name character varying CONSTRAINT versions_name_not_null NOT NULL,
    number integer CONSTRAINT versions_number_not_null NOT NULL,
    digest character varying CONSTRAINT versions_digest_not_null NOT NULL,
    kind character varying CONSTRAINT versions_kind_not_null NOT NULL,
    peft_type character varying CONSTRAINT versions_peft_type_not_null NOT NULL,
    size_bytes bigint CONSTRAINT versions_size_bytes_not_null NOT NULL,
    virtual_tokens integer CONSTRAINT versions_virtual_tokens_not_null NOT NULL,
    rank integer CONSTRAINT versions_rank_not_null NOT NULL,
    warnings json CONSTRAINT versions_warnings_not_null NOT NULL,
    origin character varying CONSTRAINT versions_origin_not_null NOT NULL,
    created_at bigint CONSTRAINT versions_created_at_not_null NOT NULL,
    has_chat_template boolean DEFAULT false CONSTRAINT versions_has_chat_template_not_null NOT NULL,
    made_from character varying,
    parts json DEFAULT '[]'::json CONSTRAINT versions_parts_not_null NOT NULL,
    replaced integer,
    traits json,
    labels json,
    source character varying,
    added_by character varying,
    comparison json,
    mark character varying,
    is_sealed boolean DEFAULT false NOT NULL
);
CREATE TABLE public.admin_keys (
    hash character varying NOT NULL,
    family character varying NOT NULL,
    expires_at bigint,
    revision bigint NOT NULL
);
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
CREATE TABLE public.draft_parts (
    prefix character varying NOT NULL,
    mark character varying NOT NULL,
    digest character varying NOT NULL
);
CREATE TABLE public.drafts (
    prefix character varying NOT NULL,
    mark character varying NOT NULL,
    name character varying NOT NULL,
    adapter json NOT NULL,
    size_bytes bigint NOT NULL,
    source character varying NOT NULL,
    created_at bigint NOT NULL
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
    revision bigint NOT NULL,
    last_used_at bigint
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
CREATE TABLE public.purges (
    prefix_hash character varying NOT NULL,
    last_version bigint NOT NULL,
    revision bigint NOT NULL,
    pending json NOT NULL
);
CREATE TABLE public.quotas (
    prefix character varying NOT NULL,
    terms json NOT NULL,
    revision bigint NOT NULL
);
CREATE TABLE public.ratings (
    reply character varying NOT NULL,
    score double precision NOT NULL,
    minute bigint NOT NULL
);
CREATE TABLE public.replicas (
    id character varying NOT NULL,
    seen_at bigint NOT NULL,
    report json NOT NULL
);
CREATE TABLE public.secrets (
    name character varying NOT NULL,
    value character varying NOT NULL
);
CREATE TABLE public.tallies (
    name character varying NOT NULL,
    version integer NOT NULL,
    split bigint NOT NULL,
    user_group bigint NOT NULL,
    mistakes_size double precision NOT NULL,
    mistakes_total double precision NOT NULL,
    mistakes_squares double precision NOT NULL,
    failures_size double precision NOT NULL,
    failures_total double precision NOT NULL,
    failures_squares double precision NOT NULL,
    unfinished_size double precision NOT NULL,
    unfinished_total double precision NOT NULL,
    unfinished_squares double precision NOT NULL,
    cut_off_size double precision NOT NULL,
    cut_off_total double precision NOT NULL,
    cut_off_squares double precision NOT NULL,
    first_token_size double precision NOT NULL,
    first_token_total double precision NOT NULL,
    first_token_squares double precision NOT NULL,
    per_token_size double precision NOT NULL,
    per_token_total double precision NOT NULL,
    per_token_squares double precision NOT NULL,
    feedback_size double precision NOT NULL,
    feedback_total double precision NOT NULL,
    feedback_squares double precision NOT NULL
);
CREATE TABLE public.timeline (
    name character varying NOT NULL,
    version integer NOT NULL,
    minute bigint NOT NULL,
    mistakes_size double precision NOT NULL,
    mistakes_total double precision NOT NULL,
    mistakes_squares double precision NOT NULL,
    failures_size double precision NOT NULL,
    failures_total double precision NOT NULL,
    failures_squares double precision NOT NULL,
    unfinished_size double precision NOT NULL,
    unfinished_total double precision NOT NULL,
    unfinished_squares double precision NOT NULL,
    cut_off_size double precision NOT NULL,
    cut_off_total double precision NOT NULL,
    cut_off_squares double precision NOT NULL,
    first_token_size double precision NOT NULL,
    first_token_total double precision NOT NULL,
    first_token_squares double precision NOT NULL,
    per_token_size double precision NOT NULL,
    per_token_total double precision NOT NULL,
    per_token_squares double precision NOT NULL,
    feedback_size double precision NOT NULL,
    feedback_total double precision NOT NULL,
    feedback_squares double precision NOT NULL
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
INSERT INTO public.adapter_versions VALUES ('a', 1, '4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798700000, false, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}', '{}', NULL, 'api', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('a', 2, '187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798700000, false, NULL, '[]', 1, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}', '{}', NULL, 'api', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('flagged', 1, '7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd', 'lora', 'LORA', 1422, 0, 1, '[]', 'flag', 1798700000, false, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}', '{}', NULL, 'flag', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('pair', 1, '9eca09dba0a21a9278094a18e36c8dd709b7f22581f13628327bfe5f6498e985', 'pair', 'LORA+PROMPT_TUNING', 2103, 1, 1, '[]', 'api', 1798700000, false, 'flagged@1+a@2', '[{"digest": "7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd", "kind": "lora", "peft_type": "LORA", "size_bytes": 1422, "virtual_tokens": 0, "rank": 1, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}}, {"digest": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "kind": "soft_prompt", "peft_type": "PROMPT_TUNING", "size_bytes": 681, "virtual_tokens": 1, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}}]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}', '{}', NULL, 'api', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('prefix', 1, '4007aabe59a569fad14570dc2ea8853410fa53dc756fc30aee96d78be1431e26', 'prefix', 'LORA', 158, 4, 0, '["\u00e9"]', 'watch', 1798700000, true, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}', '{}', NULL, 'watch', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('a', 3, '2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798700000, false, NULL, '[]', -1, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}', '{"eval": "0.9"}', 'upload', 'api', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('dora', 1, '11b9ae4348f9cf907475bf26a534a70f42823afebaf5699e8a51d613c75e3d36', 'lora', 'LORA', 2054, 0, 1, '[]', 'api', 1798700000, false, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": true, "expert_rank": 0, "is_text_only": false}', '{}', NULL, 'api', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('text-only', 1, 'bb0d5ab615141d513c83e1934e890e42ccd3ac6238b19b14d43773d03a48f404', 'lora', 'LORA', 1456, 0, 1, '["it has trained the vision tower or its projector, which cannot be applied here, so it is served for text alone"]', 'api', 1798700000, false, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": true}', '{}', NULL, 'api', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('hidden', 1, '4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'watch', 1798700000, false, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}', '{}', NULL, 'watch', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('table', 1, '01c81f6bd56aaf97ff7dfc6e1432b8705e45b37aa2602a46923bf25d8d99b5ef', 'embedding', 'LORA', 1519, 0, 1, '[]', 'api', 1798700000, false, NULL, '[{"digest": "7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd", "kind": "lora", "peft_type": "LORA", "size_bytes": 1422, "virtual_tokens": 0, "rank": 1, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}}, {"digest": "45dec9bffb6d02178c2ada22cb8f4ab5913674f6c1d4506b103e91911b774a28", "kind": "embedding", "peft_type": "LORA", "size_bytes": 97, "virtual_tokens": 0, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}}]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}', '{}', NULL, 'api', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('rows', 1, 'b61ab92dceb19c729495a3d9b1470b6a56d09bcf429f2954fabd553a22b200da', 'token_rows', 'LORA', 98, 0, 0, '[]', 'api', 1798700000, false, NULL, '[]', 0, '{"vocabulary": 9, "has_head": true, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "basis": ["weights", true, "source"]}', '{}', NULL, 'api', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('chat', 1, '3ed61bf9dfe07919c1f029847c0cf30cbafc0465e98db5f7e2f992a3f6d33199', 'lora', 'LORA', 1617, 0, 1, '[]', 'api', 1798700000, false, NULL, '[{"digest": "7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd", "kind": "lora", "peft_type": "LORA", "size_bytes": 1422, "virtual_tokens": 0, "rank": 1, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}}, {"digest": "b61ab92dceb19c729495a3d9b1470b6a56d09bcf429f2954fabd553a22b200da", "kind": "token_rows", "peft_type": "LORA", "size_bytes": 98, "virtual_tokens": 0, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 9, "has_head": true, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "basis": ["weights", true, "source"]}}, {"digest": "111ebe3778b9a79898da760a419c35e0ad4781fc6a1fe0d924562b2d84e6dec5", "kind": "tokenizer", "peft_type": "LORA", "size_bytes": 97, "virtual_tokens": 0, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}}]', 0, '{"vocabulary": 9, "has_head": true, "is_scaled": false, "expert_rank": 0, "is_text_only": false}', '{}', NULL, 'api', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('spoken', 1, '14a488958726e8885d6999f30306e4e5e91a7692871f5232ec0a2738253f685d', 'soft_prompt', 'PROMPT_TUNING', 778, 1, 0, '[]', 'api', 1798700000, false, NULL, '[{"digest": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "kind": "soft_prompt", "peft_type": "PROMPT_TUNING", "size_bytes": 681, "virtual_tokens": 1, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}}, {"digest": "111ebe3778b9a79898da760a419c35e0ad4781fc6a1fe0d924562b2d84e6dec5", "kind": "tokenizer", "peft_type": "LORA", "size_bytes": 97, "virtual_tokens": 0, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}}]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}', '{}', NULL, 'api', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('head', 1, '546541e3d9bd1e532484d30aaf5902aba553e19c6b82999072ba058d2df336c4', 'classifier', 'LORA', 98, 0, 0, '[]', 'api', 1798700000, false, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "classes": {"label_names": ["no", "yes\u0000"], "problem_type": "single_label_classification", "pad_token_id": 0}}', '{}', NULL, 'api', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('guard', 1, '4b5989b05fd2f0fb91efb50330a64fd38aec336a3ae00d44e342efefe489a0d4', 'classifier', 'LORA', 1520, 0, 1, '[]', 'api', 1798700000, false, NULL, '[{"digest": "7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd", "kind": "lora", "peft_type": "LORA", "size_bytes": 1422, "virtual_tokens": 0, "rank": 1, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}}, {"digest": "546541e3d9bd1e532484d30aaf5902aba553e19c6b82999072ba058d2df336c4", "kind": "classifier", "peft_type": "LORA", "size_bytes": 98, "virtual_tokens": 0, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "classes": {"label_names": ["no", "yes\u0000"], "problem_type": "single_label_classification", "pad_token_id": 0}}}]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "classes": {"label_names": ["no", "yes\u0000"], "problem_type": "single_label_classification", "pad_token_id": 0}}', '{}', NULL, 'api', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('embedder', 1, '6000a7bdd1a5c193494dc1f01ecba91ad1fb0a6fe3d813f6e3ff8f0f6f1371d1', 'embedder', 'LORA', 1518, 0, 1, '[]', 'api', 1798700000, false, NULL, '[{"digest": "7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd", "kind": "lora", "peft_type": "LORA", "size_bytes": 1422, "virtual_tokens": 0, "rank": 1, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}}, {"digest": "80b1e0fb311824bf9d4ca0bcd3bba60a10d4d51444d8c81f4131ea6514fe1c66", "kind": "embedder", "peft_type": "LORA", "size_bytes": 96, "virtual_tokens": 0, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "pooling": {"mode": "mean", "dimensions": 8, "includes_prompt": false, "stages": [{"type": "Dense", "activation": "Tanh", "has_residual": true}, {"type": "Normalize", "activation": "Identity", "has_residual": false}], "similarity": "cosine"}, "framing": {"prompts": [["query", "\u00e9: "]], "default_prompt_name": "query", "max_tokens": 9, "truncation_side": "left", "messages": "flat", "variables": "{\"a\": 1}", "keeps_ending": false}}}]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "pooling": {"mode": "mean", "dimensions": 8, "includes_prompt": false, "stages": [{"type": "Dense", "activation": "Tanh", "has_residual": true}, {"type": "Normalize", "activation": "Identity", "has_residual": false}], "similarity": "cosine"}, "framing": {"prompts": [["query", "\u00e9: "]], "default_prompt_name": "query", "max_tokens": 9, "truncation_side": "left", "messages": "flat", "variables": "{\"a\": 1}", "keeps_ending": false}}', '{}', NULL, 'api', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('reranker', 1, '4aa4afe4402f67bbc83b4935141fe83f116b017c9faedfb051428fe471582332', 'classifier', 'LORA', 1518, 0, 1, '[]', 'api', 1798700000, false, NULL, '[{"digest": "7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd", "kind": "lora", "peft_type": "LORA", "size_bytes": 1422, "virtual_tokens": 0, "rank": 1, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}}, {"digest": "eee61d2bc8e0c2e70bb6893a82a2793947c69962481360c97ba67d83ba864ebb", "kind": "classifier", "peft_type": "LORA", "size_bytes": 96, "virtual_tokens": 0, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "classes": {"label_names": ["LABEL_0"], "problem_type": null, "pad_token_id": null}, "framing": {"prompts": [["query", "\u00e9: "]], "default_prompt_name": "query", "max_tokens": 9, "truncation_side": "left", "messages": "flat", "variables": "{\"a\": 1}", "keeps_ending": false}}}]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "classes": {"label_names": ["LABEL_0"], "problem_type": null, "pad_token_id": null}, "framing": {"prompts": [["query", "\u00e9: "]], "default_prompt_name": "query", "max_tokens": 9, "truncation_side": "left", "messages": "flat", "variables": "{\"a\": 1}", "keeps_ending": false}}', '{}', NULL, 'api', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('chat-pair', 1, '9f484cfdf553188af88d55b7cadcddc80e6a9a364c021c10f10eef7992bde2f4', 'pair', 'LORA+PROMPT_TUNING', 2298, 1, 1, '[]', 'api', 1798700000, false, 'chat@1+a@2', '[{"digest": "7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd", "kind": "lora", "peft_type": "LORA", "size_bytes": 1422, "virtual_tokens": 0, "rank": 1, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}}, {"digest": "b61ab92dceb19c729495a3d9b1470b6a56d09bcf429f2954fabd553a22b200da", "kind": "token_rows", "peft_type": "LORA", "size_bytes": 98, "virtual_tokens": 0, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 9, "has_head": true, "is_scaled": false, "expert_rank": 0, "is_text_only": false, "basis": ["weights", true, "source"]}}, {"digest": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "kind": "soft_prompt", "peft_type": "PROMPT_TUNING", "size_bytes": 681, "virtual_tokens": 1, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}}, {"digest": "111ebe3778b9a79898da760a419c35e0ad4781fc6a1fe0d924562b2d84e6dec5", "kind": "tokenizer", "peft_type": "LORA", "size_bytes": 97, "virtual_tokens": 0, "rank": 0, "warnings": [], "has_chat_template": false, "made_from": null, "parts": [], "traits": {"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}}]', 0, '{"vocabulary": 9, "has_head": true, "is_scaled": false, "expert_rank": 0, "is_text_only": false}', '{}', NULL, 'api', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('a/own', 1, '4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798700000, false, NULL, '[]', 0, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}', '{}', NULL, 'k', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('a/own', 2, '187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798700000, false, NULL, '[]', 1, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}', '{}', NULL, 'k', 'null', NULL, false);
INSERT INTO public.adapter_versions VALUES ('a/own', 3, '2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86', 'soft_prompt', 'PROMPT_TUNING', 681, 1, 0, '[]', 'api', 1798700000, false, NULL, '[]', 2, '{"vocabulary": 0, "has_head": false, "is_scaled": false, "expert_rank": 0, "is_text_only": false}', '{}', NULL, 'k', 'null', NULL, false);
INSERT INTO public.alembic_version VALUES ('015');
INSERT INTO public.base_weights VALUES (1, 'weights');
INSERT INTO public.bucket VALUES ('4b4b773282134af88cd75262c628b483');
INSERT INTO public.copies VALUES ('80b1e0fb311824bf9d4ca0bcd3bba60a10d4d51444d8c81f4131ea6514fe1c66-604d4017', '80b1e0fb311824bf9d4ca0bcd3bba60a10d4d51444d8c81f4131ea6514fe1c66', 'stored', 1799062823);
INSERT INTO public.copies VALUES ('7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd-acbdaba3', '7e40193b4b7efcdb1cc8e5b48b0a9a417cc5b03fadb710f35e45f86e6befb5fd', 'stored', 1799062823);
INSERT INTO public.copies VALUES ('eee61d2bc8e0c2e70bb6893a82a2793947c69962481360c97ba67d83ba864ebb-1af7557d', 'eee61d2bc8e0c2e70bb6893a82a2793947c69962481360c97ba67d83ba864ebb', 'stored', 1799062823);
INSERT INTO public.copies VALUES ('4007aabe59a569fad14570dc2ea8853410fa53dc756fc30aee96d78be1431e26-8ec4f4d1', '4007aabe59a569fad14570dc2ea8853410fa53dc756fc30aee96d78be1431e26', 'stored', 1799062823);
INSERT INTO public.copies VALUES ('45dec9bffb6d02178c2ada22cb8f4ab5913674f6c1d4506b103e91911b774a28-1944e745', '45dec9bffb6d02178c2ada22cb8f4ab5913674f6c1d4506b103e91911b774a28', 'stored', 1799062823);
INSERT INTO public.copies VALUES ('11b9ae4348f9cf907475bf26a534a70f42823afebaf5699e8a51d613c75e3d36-e69f0bdb', '11b9ae4348f9cf907475bf26a534a70f42823afebaf5699e8a51d613c75e3d36', 'stored', 1799062823);
INSERT INTO public.copies VALUES ('bb0d5ab615141d513c83e1934e890e42ccd3ac6238b19b14d43773d03a48f404-2f6ccb78', 'bb0d5ab615141d513c83e1934e890e42ccd3ac6238b19b14d43773d03a48f404', 'stored', 1799062823);
INSERT INTO public.copies VALUES ('b61ab92dceb19c729495a3d9b1470b6a56d09bcf429f2954fabd553a22b200da-bb5f1d4f', 'b61ab92dceb19c729495a3d9b1470b6a56d09bcf429f2954fabd553a22b200da', 'stored', 1799062823);
INSERT INTO public.copies VALUES ('111ebe3778b9a79898da760a419c35e0ad4781fc6a1fe0d924562b2d84e6dec5-7617bba6', '111ebe3778b9a79898da760a419c35e0ad4781fc6a1fe0d924562b2d84e6dec5', 'stored', 1799062823);
INSERT INTO public.copies VALUES ('546541e3d9bd1e532484d30aaf5902aba553e19c6b82999072ba058d2df336c4-1edfedfb', '546541e3d9bd1e532484d30aaf5902aba553e19c6b82999072ba058d2df336c4', 'stored', 1799062823);
INSERT INTO public.copies VALUES ('4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197-fdb31ac0', '4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197', 'stored', 1799062823);
INSERT INTO public.copies VALUES ('187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b-b2db2298', '187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b', 'stored', 1799062823);
INSERT INTO public.copies VALUES ('2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86-8d76ec81', '2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86', 'stored', 1799062823);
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
INSERT INTO public.events VALUES (11, 1798700000, 'api', 'add', 'text-only', 'null', '{"current": 1, "versions": {"1": "bb0d5ab615141d513c83e1934e890e42ccd3ac6238b19b14d43773d03a48f404"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (12, 1798700000, 'watch', 'add', 'hidden', 'null', '{"current": 1, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (13, 1798700000, 'watch', 'hide', 'hidden', '{"current": 1, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', 'null', NULL, NULL);
INSERT INTO public.events VALUES (14, 1798700000, 'api', 'add', 'table', 'null', '{"current": 1, "versions": {"1": "01c81f6bd56aaf97ff7dfc6e1432b8705e45b37aa2602a46923bf25d8d99b5ef"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (15, 1798700000, 'api', 'add', 'rows', 'null', '{"current": 1, "versions": {"1": "b61ab92dceb19c729495a3d9b1470b6a56d09bcf429f2954fabd553a22b200da"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (16, 1798700000, 'api', 'add', 'chat', 'null', '{"current": 1, "versions": {"1": "3ed61bf9dfe07919c1f029847c0cf30cbafc0465e98db5f7e2f992a3f6d33199"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (17, 1798700000, 'api', 'add', 'spoken', 'null', '{"current": 1, "versions": {"1": "14a488958726e8885d6999f30306e4e5e91a7692871f5232ec0a2738253f685d"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (18, 1798700000, 'api', 'add', 'head', 'null', '{"current": 1, "versions": {"1": "546541e3d9bd1e532484d30aaf5902aba553e19c6b82999072ba058d2df336c4"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (19, 1798700000, 'api', 'add', 'guard', 'null', '{"current": 1, "versions": {"1": "4b5989b05fd2f0fb91efb50330a64fd38aec336a3ae00d44e342efefe489a0d4"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (20, 1798700000, 'api', 'add', 'embedder', 'null', '{"current": 1, "versions": {"1": "6000a7bdd1a5c193494dc1f01ecba91ad1fb0a6fe3d813f6e3ff8f0f6f1371d1"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (21, 1798700000, 'api', 'add', 'reranker', 'null', '{"current": 1, "versions": {"1": "4aa4afe4402f67bbc83b4935141fe83f116b017c9faedfb051428fe471582332"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (22, 1798700000, 'api', 'add', 'chat-pair', 'null', '{"current": 1, "versions": {"1": "9f484cfdf553188af88d55b7cadcddc80e6a9a364c021c10f10eef7992bde2f4"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.events VALUES (23, 1798700000, 'admin', 'create_key', 'old', 'null', '{"max_adapters": null, "max_bytes": null, "max_running": null, "name": "old", "prefix": "b/", "role": "use", "expires_at": null, "created_at": 1798700000, "revoked_at": null, "rotated_at": null, "tenancy": 0}', NULL, NULL);
INSERT INTO public.events VALUES (24, 1798700000, 'admin', 'revoke_key', 'old', '{"max_adapters": null, "max_bytes": null, "max_running": null, "name": "old", "prefix": "b/", "role": "use", "expires_at": null, "created_at": 1798700000, "revoked_at": null, "rotated_at": null, "tenancy": 0}', '{"max_adapters": null, "max_bytes": null, "max_running": null, "name": "old", "prefix": "b/", "role": "use", "expires_at": null, "created_at": 1798700000, "revoked_at": 1798700000, "rotated_at": null, "tenancy": 0}', NULL, NULL);
INSERT INTO public.events VALUES (25, 1798700000, 'admin', 'create_key', 'k', 'null', '{"max_adapters": null, "max_bytes": 9999, "max_running": null, "name": "k", "prefix": "a/", "role": "manage", "expires_at": null, "created_at": 1798700000, "revoked_at": null, "rotated_at": null, "tenancy": 0}', NULL, NULL);
INSERT INTO public.events VALUES (26, 1798700000, 'k', 'add', 'a/own', 'null', '{"current": 1, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', 'a/', 272);
INSERT INTO public.events VALUES (27, 1798700000, 'k', 'add', 'a/own', '{"current": 1, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', '{"current": 2, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', 'a/', 780);
INSERT INTO public.events VALUES (28, 1798700000, 'k', 'add', 'a/own', '{"current": 2, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', '{"current": 3, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "3": "2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', 'a/', 1434);
INSERT INTO public.events VALUES (29, 1798700000, 'api', 'rollback', 'a/own', '{"current": 3, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "3": "2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', '{"current": 2, "versions": {"1": "4e3c6a9d44c69b4caaa22e2a91461fafc9923e8b54b289a0133d57d7cebda197", "2": "187ea0d89d7805eec6806fc6c9ca344408a6ffae263b678fc30cd61244a67c8b", "3": "2a38ec110a9ac135388c6284f364251450fb49002634cf8eac76c99b15fe4c86"}, "aliases": {}, "traffic": {}, "keep_loaded": false, "labels": {}}', NULL, NULL);
INSERT INTO public.keys VALUES ('8aa0078ea9cda65ff475c4192897a1f40eba58741373937998d386437bfdeaa5', 'old', '{"max_adapters": null, "max_bytes": null, "max_running": null, "name": "old", "prefix": "b/", "role": "use", "expires_at": null, "created_at": 1798700000, "revoked_at": 1798700000, "rotated_at": null, "tenancy": 0}', 2, NULL);
INSERT INTO public.keys VALUES ('6996d2c5ac3e3294f8e22f91a7cbeb51d5eda1ccb1e41b2f0b98b1839e15e2ec', 'k', '{"max_adapters": null, "max_bytes": 9999, "max_running": null, "name": "k", "prefix": "a/", "role": "manage", "expires_at": null, "created_at": 1798700000, "revoked_at": null, "rotated_at": null, "tenancy": 0}', 3, NULL);
INSERT INTO public.names VALUES ('flagged', 1, 1, 'flag', 'files', 3, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('pair', 1, 1, 'api', NULL, 4, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('removed', NULL, 1, 'api', NULL, 6, NULL, 'null', 2, NULL);
INSERT INTO public.names VALUES ('prefix', 1, 1, 'watch', 'seen', 7, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('a', 2, 3, 'api', NULL, 9, NULL, '{"aliases": {"next": 3}, "traffic": {"1": 10, "2": 90}, "keep_loaded": true, "is_rolled_back": false, "split": 4, "rollout": null, "shared": false}', 4, NULL);
INSERT INTO public.names VALUES ('dora', 1, 1, 'api', NULL, 10, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('text-only', 1, 1, 'api', NULL, 11, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('hidden', NULL, 1, 'watch', 'watched', 13, 1, 'null', 2, NULL);
INSERT INTO public.names VALUES ('table', 1, 1, 'api', NULL, 14, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('rows', 1, 1, 'api', NULL, 15, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('chat', 1, 1, 'api', NULL, 16, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('spoken', 1, 1, 'api', NULL, 17, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('head', 1, 1, 'api', NULL, 18, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('guard', 1, 1, 'api', NULL, 19, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('embedder', 1, 1, 'api', NULL, 20, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('reranker', 1, 1, 'api', NULL, 21, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('chat-pair', 1, 1, 'api', NULL, 22, NULL, 'null', 1, NULL);
INSERT INTO public.names VALUES ('a/own', 2, 3, 'api', NULL, 26, NULL, '{"aliases": {}, "traffic": {}, "keep_loaded": false, "is_rolled_back": true, "split": 4, "rollout": null, "shared": false}', 4, NULL);
INSERT INTO public.secrets VALUES ('replies', '6b31dcea62d165bb41a370e76d31c1aad201f11d440d7eb35cfa187f78ec8c51');
INSERT INTO public.usage VALUES ('2026-12-31', 'admin', '', 'a', 'w', 1, 2, 3);
INSERT INTO public.usage VALUES ('2026-12-31', 'k', 'a/', 'a/own', 'w', 1, 2, 3);
ALTER TABLE ONLY public.admin_keys
    ADD CONSTRAINT admin_keys_pkey PRIMARY KEY (hash);
ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.base_weights
    ADD CONSTRAINT base_weights_pkey PRIMARY KEY (number);
ALTER TABLE ONLY public.bucket
    ADD CONSTRAINT bucket_pkey PRIMARY KEY (store_id);
ALTER TABLE ONLY public.copies
    ADD CONSTRAINT copies_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.draft_parts
    ADD CONSTRAINT draft_parts_pkey PRIMARY KEY (prefix, mark, digest);
ALTER TABLE ONLY public.drafts
    ADD CONSTRAINT drafts_pkey PRIMARY KEY (prefix, mark);
ALTER TABLE ONLY public.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.forgotten
    ADD CONSTRAINT forgotten_pkey PRIMARY KEY (prefix);
ALTER TABLE ONLY public.keys
    ADD CONSTRAINT keys_pkey PRIMARY KEY (hash);
ALTER TABLE ONLY public.names
    ADD CONSTRAINT names_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.purges
    ADD CONSTRAINT purges_pkey PRIMARY KEY (prefix_hash);
ALTER TABLE ONLY public.quotas
    ADD CONSTRAINT quotas_pkey PRIMARY KEY (prefix);
ALTER TABLE ONLY public.ratings
    ADD CONSTRAINT ratings_pkey PRIMARY KEY (reply);
ALTER TABLE ONLY public.replicas
    ADD CONSTRAINT replicas_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.secrets
    ADD CONSTRAINT secrets_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.tallies
    ADD CONSTRAINT tallies_pkey PRIMARY KEY (name, version, split, user_group);
ALTER TABLE ONLY public.timeline
    ADD CONSTRAINT timeline_pkey PRIMARY KEY (name, version, minute);
ALTER TABLE ONLY public.usage
    ADD CONSTRAINT usage_pkey PRIMARY KEY (day, key, prefix, model, writer);
ALTER TABLE ONLY public.verdicts
    ADD CONSTRAINT verdicts_pkey PRIMARY KEY (key);
ALTER TABLE ONLY public.adapter_versions
    ADD CONSTRAINT versions_pkey PRIMARY KEY (name, number);
CREATE INDEX ix_copies_digest ON public.copies USING btree (digest);
CREATE INDEX ix_copies_keep_until ON public.copies USING btree (keep_until);
CREATE INDEX ix_draft_parts_digest ON public.draft_parts USING btree (digest);
CREATE INDEX ix_events_name ON public.events USING btree (name text_pattern_ops, id);
CREATE INDEX ix_events_tenant ON public.events USING btree (tenant, tenant_bytes) WHERE (tenant IS NOT NULL);
CREATE INDEX ix_keys_name ON public.keys USING btree (name);
CREATE INDEX ix_keys_revision ON public.keys USING btree (revision);
CREATE INDEX ix_names_hidden ON public.names USING btree (name text_pattern_ops) WHERE (hidden_version IS NOT NULL);
CREATE INDEX ix_names_removed ON public.names USING btree (removed_by, revision) WHERE (removed_by IS NOT NULL);
CREATE INDEX ix_names_revision ON public.names USING btree (revision);
CREATE INDEX ix_purges_revision ON public.purges USING btree (revision);
CREATE INDEX ix_ratings_minute ON public.ratings USING btree (minute);
CREATE INDEX ix_timeline_minute ON public.timeline USING btree (minute);
CREATE INDEX ix_usage_prefix ON public.usage USING btree (prefix text_pattern_ops);
CREATE INDEX ix_versions_digest ON public.adapter_versions USING btree (digest);
CREATE INDEX ix_versions_sizes ON public.adapter_versions USING btree (name text_pattern_ops, size_bytes);
CREATE INDEX ix_versions_with_parts ON public.adapter_versions USING btree (number) WHERE (substr(((parts)::character varying)::text, 2, 1) = '{'::text);
ALTER TABLE ONLY public.adapter_versions
    ADD CONSTRAINT versions_name_fkey FOREIGN KEY (name) REFERENCES public.names(name);
