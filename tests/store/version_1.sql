-- What a server stored at schema version 1. Every later release must open it, so it never changes.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE response_items (
            response_id TEXT NOT NULL REFERENCES responses (id) ON DELETE CASCADE,
            position INTEGER NOT NULL,
            is_output INTEGER NOT NULL,
            id TEXT NOT NULL,
            body TEXT NOT NULL,
            PRIMARY KEY (response_id, position)
        );
INSERT INTO "response_items" VALUES('resp_78ed14f4c3adfb39d6ee3a4db4fef5e43f2349da5492eb83',0,0,'msg_908b84c370d97543e1dc9f6fb07bf64e691095e2c6120d4a','{"type":"message","role":"developer","content":[{"type":"input_text","text":"Be brief."}],"id":"msg_908b84c370d97543e1dc9f6fb07bf64e691095e2c6120d4a","status":"completed"}');
INSERT INTO "response_items" VALUES('resp_78ed14f4c3adfb39d6ee3a4db4fef5e43f2349da5492eb83',1,0,'msg_cb2564d3e5ea3ee3d335a8b0e615615bc1eec70f44378770','{"type":"message","role":"user","content":[{"type":"input_text","text":"Hi"}],"id":"msg_cb2564d3e5ea3ee3d335a8b0e615615bc1eec70f44378770","status":"completed"}');
INSERT INTO "response_items" VALUES('resp_78ed14f4c3adfb39d6ee3a4db4fef5e43f2349da5492eb83',2,0,'rs_049f1388b71aa44dd7a39f67d0a3a822f3ef156aab869d56','{"type":"reasoning","summary":[{"type":"summary_text","text":"A greeting."}],"content":[{"type":"reasoning_text","text":"Greet back."}],"id":"rs_049f1388b71aa44dd7a39f67d0a3a822f3ef156aab869d56","status":"completed"}');
INSERT INTO "response_items" VALUES('resp_78ed14f4c3adfb39d6ee3a4db4fef5e43f2349da5492eb83',3,0,'msg_04a8ab2d07647450f86ba2ee3ee4b7cf830ab933124d0788','{"type":"message","role":"assistant","content":[{"type":"output_text","text":"Hello.","annotations":[],"logprobs":[]},{"type":"refusal","refusal":"No jokes."}],"id":"msg_04a8ab2d07647450f86ba2ee3ee4b7cf830ab933124d0788","status":"completed"}');
INSERT INTO "response_items" VALUES('resp_78ed14f4c3adfb39d6ee3a4db4fef5e43f2349da5492eb83',4,0,'msg_63deead7b422e932bbf4bc499a1ee8278169de3e0c8baeb0','{"type":"message","role":"user","content":[{"type":"input_text","text":"What''s the weather in Tromsø?"}],"id":"msg_63deead7b422e932bbf4bc499a1ee8278169de3e0c8baeb0","status":"completed"}');
INSERT INTO "response_items" VALUES('resp_78ed14f4c3adfb39d6ee3a4db4fef5e43f2349da5492eb83',5,1,'fc_ea82ba66f51a41e4c4c9ab0845e8cb262c299944accab220','{"type":"function_call","call_id":"call_9dc6412c69fe6fb257457de9","name":"weather","arguments":"{\"city\": \"Tromsø\"}","id":"fc_ea82ba66f51a41e4c4c9ab0845e8cb262c299944accab220","status":"completed"}');
INSERT INTO "response_items" VALUES('resp_0f268da68149bc8ac9e2b42f502ffecb18d44bc0b9ade7cb',0,0,'fco_048b784d2dde4909a8cd519d4ff12f06eb2c49e7d6ac003b','{"type":"function_call_output","call_id":"call_9dc6412c69fe6fb257457de9","output":"snow","id":"fco_048b784d2dde4909a8cd519d4ff12f06eb2c49e7d6ac003b","status":"completed"}');
INSERT INTO "response_items" VALUES('resp_0f268da68149bc8ac9e2b42f502ffecb18d44bc0b9ade7cb',1,1,'msg_3f7e24b146be3ae2a360614628080531c0615ac9de34c693','{"type":"message","id":"msg_3f7e24b146be3ae2a360614628080531c0615ac9de34c693","status":"incomplete","role":"assistant","content":[{"type":"output_text","text":"<tool_","annotations":[],"logprobs":[{"token":"<","logprob":-1.460533618927002,"bytes":[60],"top_logprobs":[{"token":"<","logprob":-1.460533618927002,"bytes":[60]}]},{"token":"tool","logprob":-0.04837121069431305,"bytes":[116,111,111,108],"top_logprobs":[{"token":"tool","logprob":-0.04837121069431305,"bytes":[116,111,111,108]}]},{"token":"_","logprob":-0.0007098776986822486,"bytes":[95],"top_logprobs":[{"token":"_","logprob":-0.0007098776986822486,"bytes":[95]}]}]}]}');
CREATE TABLE responses (
            id TEXT PRIMARY KEY NOT NULL,
            stored_at REAL NOT NULL,
            previous_id TEXT,
            body TEXT NOT NULL
        );
INSERT INTO "responses" VALUES('resp_78ed14f4c3adfb39d6ee3a4db4fef5e43f2349da5492eb83',1.79819267743899083135e+09,NULL,'{"object":"response","id":"resp_78ed14f4c3adfb39d6ee3a4db4fef5e43f2349da5492eb83","created_at":1798192666,"completed_at":1798192677,"model":"smol","status":"completed","error":null,"incomplete_details":null,"output":[],"usage":{"input_tokens":166,"output_tokens":26,"total_tokens":192,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}},"instructions":null,"previous_response_id":null,"store":true,"metadata":{"team":"north"},"max_output_tokens":null,"temperature":0.0,"top_p":null,"top_logprobs":0,"text":{"format":{"type":"text"}},"tools":[{"type":"function","name":"weather","description":"Tells the weather.","parameters":{"type":"object","properties":{"city":{"type":"string"}},"required":["city"]},"strict":true}],"tool_choice":{"type":"function","name":"weather"},"parallel_tool_calls":true,"truncation":"disabled"}');
INSERT INTO "responses" VALUES('resp_0f268da68149bc8ac9e2b42f502ffecb18d44bc0b9ade7cb',1.79819268076144981377e+09,'resp_78ed14f4c3adfb39d6ee3a4db4fef5e43f2349da5492eb83','{"object":"response","id":"resp_0f268da68149bc8ac9e2b42f502ffecb18d44bc0b9ade7cb","created_at":1798192677,"completed_at":null,"model":"smol","status":"incomplete","error":null,"incomplete_details":{"reason":"max_output_tokens"},"output":[],"usage":{"input_tokens":106,"output_tokens":3,"total_tokens":109,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens_details":{"reasoning_tokens":0}},"instructions":"Use the result.","previous_response_id":"resp_78ed14f4c3adfb39d6ee3a4db4fef5e43f2349da5492eb83","store":true,"metadata":{},"max_output_tokens":3,"temperature":0.0,"top_p":null,"top_logprobs":1,"text":{"format":{"type":"text"}},"tools":[],"tool_choice":"auto","parallel_tool_calls":true,"truncation":"disabled"}');
CREATE INDEX responses_by_age ON responses (stored_at);
CREATE INDEX response_items_by_id ON response_items (id);
COMMIT;
