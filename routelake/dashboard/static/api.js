// Calls to the server.
import { encode } from "./state.js";

const MAX_URL = 60_000; // characters; the server cuts off a request whose head passes 64 KiB

export async function call(url, options) {
  if (url.length > MAX_URL) throw new Error("The address is too long for the server: shorten a filter.");
  let response;
  try {
    response = await fetch(url, { ...options, referrerPolicy: "strict-origin" }); // or each call would repeat a long address
  } catch (error) {
    throw error.name === "AbortError" ? error : new Error("The dashboard's server does not answer.");
  }
  if (response.ok) return response;
  const isJson = response.headers.get("content-type")?.includes("json");
  throw new Error(isJson ? (await response.json()).error : await response.text());
}

export const chartUrl = (name, values) => `api/charts/${name}${encode(values)}`;

// A chart's rows as objects, and its query.
export async function fetchChart(name, values, signal) {
  const { columns, rows, query, unreadable } = await (await call(chartUrl(name, values), { signal })).json();
  const toObject = (row) => {
    const object = {};
    for (let index = 0; index < row.length; index++) object[columns[index]] = row[index];
    return object;
  };
  return { columns, rows: rows.map(toObject), query, unreadable };
}
