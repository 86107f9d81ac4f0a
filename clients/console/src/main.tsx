import { createRoot } from "react-dom/client";
import { App } from "./app/App";
import { applyTheme } from "./app/theme";
import "./styles/index.css";

applyTheme();
createRoot(document.getElementById("root") ?? document.body).render(<App />);
