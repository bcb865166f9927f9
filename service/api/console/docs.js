// Starts Swagger UI. All addresses are relative, so that it works behind a path prefix.

import { ROOT } from "./api.js";

const spec = await (await fetch(new URL("openapi.json", ROOT))).json();
spec.servers = [{ url: ROOT.href.replace(/\/$/, "") }];
SwaggerUIBundle({ spec, dom_id: "#api", deepLinking: true, defaultModelsExpandDepth: 0 });
